package agent

import (
	"errors"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/trainstatus"
)

// protocolVersion changes whenever the Python package has to change with the agent.
const protocolVersion = 3

// The requests, each with the fields that it reads.
const (
	opOpen     = "open"    // Open
	opMemory   = "memory"  // Size. Waits until no save reads the memory, and grows it
	opReserve  = "reserve" // Size. Grows the memory only if it is free
	opSave     = "save"    // Status, Elapsed, Background, and Failure, Folder, or Blocks, Shared, Filling and the body
	opFilled   = "filled"  // Size or Failure. Tells a save how far the memory is filled. It has no reply
	opWait     = "wait"
	opDeadline = "deadline" // Grace
	opLag      = "lag"
	opLoad     = "load"     // Selector, and Failure or Folder and Merge if it is not a load of tensors
	opRollback = "rollback" // Like a load
	opWatch    = "watch"    // Number, Interval, Timeout

	// These follow a reply whose Phase is set.
	opValues  = "values" // Rank
	opCatalog = "catalog"
	opRead    = "read"    // Blocks, Size
	opCompare = "compare" // Pairs
	opNext    = "next"    // Failure. Ends the phase
)

// The phases of a load, in which the trainer has the word.
const (
	phaseStage = "stage" // read and check a candidate
	phaseApply = "apply" // every rank has staged it: make the changes that can fail
)

// phaseCapture asks a parameter server's trainer for its state. It may ask for "memory", and
// ends the phase with Blocks and the body.
const phaseCapture = "capture"

type request struct {
	ID int64  `json:"id"`
	Op string `json:"op"`
	// Progress asks for notices until the reply.
	Progress bool `json:"progress"`
	// Failure is the trainer's own, which the other ranks must hear of.
	Failure *failure `json:"failure"`

	Open       openRequest        `json:"open"`
	Size       int64              `json:"size"`
	Grace      seconds            `json:"grace"`
	Status     trainstatus.Status `json:"status"`
	Background bool               `json:"background"`
	Blocks     blocks             `json:"blocks"`
	// Shared describes what the ranks split among them. All must give the same.
	Shared string `json:"shared"`
	// Elapsed is how long the trainer has spent on a save before this request.
	Elapsed seconds `json:"elapsed"`
	// Filling says that the memory is still being filled, from its start.
	Filling  bool        `json:"filling"`
	Folder   string      `json:"folder"`
	Merge    bool        `json:"merge"`
	Number   int64       `json:"number"`
	Selector string      `json:"selector"` // the newest if empty
	Interval seconds     `json:"interval"`
	Timeout  seconds     `json:"timeout"`
	Rank     int         `json:"rank"`
	Pairs    [][2]string `json:"pairs"`
	PS       psRequest   `json:"ps"`

	body      []byte
	began     time.Time // of a save, in the trainer
	malformed error
}

// A reply answers the request with its ID. With ID 0 it is a notice instead.
type reply struct {
	ID      int64    `json:"id"`
	Failure *failure `json:"failure,omitempty"`
	// Earlier is what went wrong with saves before the one that was asked about.
	Earlier *failure `json:"earlier,omitempty"`

	Checkpoint     any            `json:"checkpoint,omitempty"`
	Size           int64          `json:"size,omitempty"`
	Phase          string         `json:"phase,omitempty"`
	WorldSize      int            `json:"world_size,omitempty"`
	Tensors        []storedTensor `json:"tensors,omitempty"`
	Lag            *lag           `json:"lag,omitempty"`
	Different      []string       `json:"different,omitempty"`
	MetricsAddress string         `json:"metrics_address,omitempty"`
	Table          *tableShape    `json:"table,omitempty"`
	Number         int64          `json:"number,omitempty"`
	Ended          bool           `json:"ended,omitempty"`

	Warning  string    `json:"warning,omitempty"`
	Progress *[2]int64 `json:"progress,omitempty"`

	body []byte
}

type lag struct {
	Saves     int    `json:"saves"`
	FirstStep int64  `json:"first_step"`
	LastStep  int64  `json:"last_step"`
	Since     int64  `json:"since"` // in Unix seconds
	Error     string `json:"error,omitempty"`
}

func newLag(l checkpoint.Lag) *lag {
	if l.Saves == 0 {
		return nil
	}
	result := &lag{Saves: l.Saves, FirstStep: l.FirstStep, LastStep: l.LastStep, Since: l.Since.Unix()}
	if l.Err != nil {
		result.Error = l.Err.Error()
	}
	return result
}

type eventMessage struct {
	Kind         checkpoint.EventKind `json:"kind"`
	Number       int64                `json:"number"`
	Step         int64                `json:"step"`
	Seconds      float64              `json:"seconds"`
	StallSeconds float64              `json:"stall_seconds"`
	Bytes        int64                `json:"bytes"`
	StoredBytes  int64                `json:"stored_bytes"`
	Deleted      []int64              `json:"deleted,omitempty"`
	Failure      *failure             `json:"failure,omitempty"`
}

func newEventMessage(e checkpoint.Event) eventMessage {
	return eventMessage{
		Kind: e.Kind, Number: e.Number, Step: e.Step, Seconds: e.Duration.Seconds(), StallSeconds: e.Stall.Seconds(),
		Bytes: e.Bytes, StoredBytes: e.StoredBytes, Deleted: e.Deleted, Failure: newFailure(e.Err),
	}
}

type seconds float64

// duration saturates at about 30 years.
func (s seconds) duration() time.Duration {
	return time.Duration(max(-1e9, min(s, 1e9)) * seconds(time.Second))
}

// A failure is an error on its way to or from the trainer.
type failure struct {
	Kind    string `json:"kind"`
	Message string `json:"message"`
}

// failureKinds has the most telling kinds first.
var failureKinds = []struct {
	name string
	err  error
}{
	{"interrupted", client.ErrInterrupted},
	{"refused", client.ErrRefused},
	{"fenced", checkpoint.ErrFenced},
	{"incompatible", checkpoint.ErrIncompatible},
	{"corrupt", checkpoint.ErrCorrupt},
	{"no_checkpoint", checkpoint.ErrNoCheckpoint},
}

func newFailure(err error) *failure {
	if err == nil {
		return nil
	}
	if errors.As(err, new(usageError)) {
		return &failure{"usage", err.Error()}
	}
	for _, kind := range failureKinds {
		if errors.Is(err, kind.err) {
			return &failure{kind.name, err.Error()}
		}
	}
	return &failure{"failed", err.Error()}
}

func (f *failure) Error() string { return f.Message }

// Is never matches ErrCorrupt: only the agent's own reads may prove damage.
func (f *failure) Is(target error) bool {
	return f.Kind == "incompatible" && errors.Is(target, checkpoint.ErrIncompatible)
}

// failed returns the trainer's failure, or what is wrong with the request itself.
func (r *request) failed() error {
	if r.Failure != nil {
		return r.Failure
	}
	return r.malformed
}
