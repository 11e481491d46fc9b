package wire

import (
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// A Body is a result that travels as bytes, after the reply's JSON.
type Body []byte

// Opened has the address of the metrics, if they are served.
type Opened struct {
	MetricsAddress string `json:"metrics_address,omitempty"`
}

// Attached describes the `ckpt run` that started the client.
type Attached struct {
	Rank      int    `json:"rank"`
	WorldSize int    `json:"world_size"`
	Launch    string `json:"launch"`
	Merge     bool   `json:"merge"`
	// Resumed is in the folder $CKPT_RESUME. It is nil on a fresh start, or if there is a Refusal.
	Resumed *Record `json:"resumed"`
	// Refusal says why no folder can be restored or saved here.
	Refusal *Failure `json:"refusal"`
}

// Lent has the buffer's size, which may have grown.
type Lent struct {
	Size int64 `json:"size"`
}

// Saved has no checkpoint for a save that has only started.
type Saved struct {
	Checkpoint *Record `json:"checkpoint,omitempty"`
	// Uploading is set while only the cache has the checkpoint.
	Uploading bool `json:"uploading,omitempty"`
	// IsInMemory is false for a save to memory that was skipped.
	IsInMemory bool `json:"in_memory,omitempty"`
	// Earlier is what went wrong with the saves before that one.
	Earlier *Failure `json:"earlier,omitempty"`
}

// Memory is a checkpoint.MemoryStatus. It is also busy while a save reads the buffer.
type Memory struct {
	Saved         int64 `json:"saved"`
	Skipped       int64 `json:"skipped"`
	Failed        int64 `json:"failed"`
	Step          int64 `json:"step"`
	IsBusy        bool  `json:"busy"`
	HasDiverged   bool  `json:"diverged"`
	NeedsLockstep bool  `json:"lockstep"`
}

// A Verdict is not final while a save is still being written.
type Verdict struct {
	IsFinal bool `json:"final"`
}

// Found has a Record or a Resumed.
type Found struct {
	Checkpoint any `json:"checkpoint,omitempty"`
}

// Resumed is where a parameter server's trainer goes on from.
type Resumed struct {
	Number int64              `json:"number"`
	Status trainstatus.Status `json:"status"`
}

// A Phase gives the trainer a turn within a longer request, which it ends with EndPhase.
type Phase struct {
	Name string `json:"phase"`
	// WorldSize counts the ranks that saved the checkpoint.
	WorldSize int `json:"world_size,omitempty"`
	// InParts means that it holds no Python state, and that ReadContents describes it.
	InParts bool `json:"in_parts,omitempty"`
}

// The names of the phases. After the last reply of a load the trainer applies it, which
// cannot fail, or undoes it.
const (
	PhaseStage     = "stage"     // read and check a candidate
	PhaseOverwrite = "overwrite" // every rank has staged it: make the changes that can fail
	PhaseCapture   = "capture"   // copy the state to the buffer, for the parameter servers
)

// A Catalog lists the tensors of all ranks.
type Catalog []StoredTensor

// A StoredTensor is whole, even if ranks saved it in shards.
type StoredTensor struct {
	Name  string       `json:"name"`
	DType tensor.DType `json:"dtype"`
	Shape []int64      `json:"shape"`
}

// A StoredPart has Tensors or Files. Prefix, and then the name of a tensor, is its name in the Catalog.
type StoredPart struct {
	Name    string       `json:"name"`
	Kind    string       `json:"kind"`
	Prefix  string       `json:"prefix"`
	Tensors []string     `json:"tensors,omitempty"`
	Files   []StoredFile `json:"files,omitempty"`
}

// A StoredFile is one rank's. If it is named as safetensors are, it has Tensors or a Problem.
type StoredFile struct {
	ID      int      `json:"id"`
	Name    string   `json:"name"`
	Rank    int      `json:"rank"`
	Prefix  string   `json:"prefix"`
	Tensors []string `json:"tensors,omitempty"`
	Problem string   `json:"problem,omitempty"`
}

// Lag is a checkpoint.Lag.
type Lag struct {
	Saves     int      `json:"saves"`
	FirstStep int64    `json:"first_step"`
	LastStep  int64    `json:"last_step"`
	Since     int64    `json:"since"` // in Unix seconds
	Failure   *Failure `json:"failure,omitempty"`
}

// A TableShape gives the floats of a dense table, or those for each key of a sparse one.
type TableShape struct {
	Dim       int  `json:"dim"`
	PullWidth int  `json:"pull_width"`
	PushWidth int  `json:"push_width"`
	Geo       bool `json:"geo"`
}

// An Event is a checkpoint.Event, as one line of the pipe for events.
type Event struct {
	Kind         string   `json:"kind"`
	Number       int64    `json:"number"`
	Step         int64    `json:"step"`
	Seconds      float64  `json:"seconds"`
	StallSeconds float64  `json:"stall_seconds"`
	Bytes        int64    `json:"bytes"`
	StoredBytes  int64    `json:"stored_bytes"`
	Deleted      []int64  `json:"deleted,omitempty"`
	Failure      *Failure `json:"failure,omitempty"`
}
