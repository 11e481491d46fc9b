// Package wire is the protocol between a host process and its clients: the Python package
// and `ckpt done`. A client sends one request at a time, and each gets one reply.
package wire

import (
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// version changes whenever the Python package has to change with the host.
const version = 6

// requestTypes has every request, under its name on the wire.
var requestTypes = map[string]func() any{
	// These come first. All but check_keep give the connection its job.
	"open_writer": newOf[OpenWriter], "open_reader": newOf[OpenReader], "ps.dial": newOf[Dial],
	"attach": newOf[Attach], "check_keep": newOf[CheckKeep],

	"borrow": newOf[Borrow], "reserve": newOf[Reserve],
	"save": newOf[Save], "filled": newOf[Filled], "save_folder": newOf[SaveFolder], "fail_save": newOf[FailSave],
	"wait": newOf[Wait], "deadline": newOf[Deadline], "lag": newOf[AskLag], "verdict": newOf[AskVerdict], "memory": newOf[AskMemory],
	"load": newOf[Load], "rollback": newOf[Rollback], "watch": newOf[Watch],

	// These follow a Phase.
	"values": newOf[ReadValues], "catalog": newOf[ReadCatalog], "check": newOf[CheckBlocks], "read": newOf[ReadBlocks],
	"contents": newOf[ReadContents], "file": newOf[ReadFile], "compare": newOf[Compare], "next": newOf[EndPhase],

	"ps.track": newOf[Track], "ps.load": newOf[LoadJob], "ps.rejoin": newOf[Rejoin],
	"ps.end_step": newOf[EndStep], "ps.report": newOf[Report], "ps.save": newOf[SaveJob], "ps.finish": newOf[Finish],
	"ps.barrier": newOf[Barrier], "ps.export": newOf[Export],
	"ps.table": newOf[DescribeTable], "ps.pull": newOf[Pull], "ps.push": newOf[Push], "ps.end_day": newOf[EndDay],
}

func newOf[T any]() any { return new(T) }

// OpenWriter makes the connection a root's writer, and gets Opened. A file that comes with the
// request is a pipe for events.
type OpenWriter struct {
	Root          Path      `json:"root"`
	Keep          KeepRules `json:"keep"`
	Rank          int       `json:"rank"`
	WorldSize     int       `json:"world_size"`
	Launch        string    `json:"launch"`
	Timeout       Seconds   `json:"timeout"`
	Compress      bool      `json:"compress"`
	Incremental   bool      `json:"incremental"`
	MaxChain      int       `json:"max_chain"`
	CacheDir      Path      `json:"cache_dir"`
	CacheSize     int       `json:"cache_size"`
	AllowForeign  bool      `json:"allow_foreign"`
	MemoryDir     Path      `json:"memory_dir"`
	MemoryCopies  int       `json:"memory_copies"`
	MemoryAddress string    `json:"memory_address"`
	// Presence is the trainer's presence file, if it could make one.
	Presence      Path   `json:"presence"`
	MetricsListen string `json:"metrics_listen"`
	// Pretrained are files, by name, to store with every state.
	Pretrained map[string][]byte `json:"pretrained"`
}

// OpenReader lets the connection load and watch. With several ranks it may load once, with the others.
type OpenReader struct {
	Root      Path    `json:"root"`
	Rank      int     `json:"rank"`
	WorldSize int     `json:"world_size"`
	Launch    string  `json:"launch"`
	Timeout   Seconds `json:"timeout"`
}

// Attach lets the connection save folders through the Saver of `ckpt run`, and gets Attached.
type Attach struct{}

// CheckKeep fails if OpenWriter would refuse these rules.
type CheckKeep struct {
	Keep KeepRules `json:"keep"`
}

// Borrow waits until no save reads the buffer, grows it, and gets Lent. The trainer may write
// to the buffer only from then until the Save that follows or, if that is Filling, until its last Filled.
type Borrow struct {
	Size int64 `json:"size"`
}

// Reserve is Borrow, but also shrinks the buffer, and does nothing while a save reads the buffer.
type Reserve Borrow

// Save stores blocks of the buffer, and the request's body as the values. It gets Saved.
type Save struct {
	Status     trainstatus.Status `json:"status"`
	Background bool               `json:"background"`
	Blocks     Blocks             `json:"blocks"`
	// Shared describes what the ranks split among them. All must give the same.
	Shared string `json:"shared"`
	// Findings are those that the trainer has made itself, such as replicas that differ.
	Findings []health.Finding `json:"findings"`
	// Elapsed is how long the trainer has spent on the save before this request.
	Elapsed Seconds `json:"elapsed"`
	// Filling says that the buffer is still being filled, from its start.
	Filling bool `json:"filling"`
	// Last marks the save at a stop, which goes before those that wait in the cache.
	Last bool `json:"last"`
	// To is empty for a durable save.
	To string `json:"to"`
}

// Where else a Save can go.
const (
	ToMemory = "memory"
	ToBoth   = "both"
)

// AskMemory gets a Memory, once it has done what its fields ask for.
type AskMemory struct {
	// Skip counts a save to memory that the trainer does not make.
	Skip bool `json:"skip"`
	// Free frees the saves to memory when the connection ends.
	Free bool `json:"free"`
	// Wait gives the last one some seconds to be written and copied.
	Wait bool `json:"wait"`
}

// AskVerdict fails if the last save that is written has diverged. It gets a Verdict.
type AskVerdict struct {
	// Wait first waits until the last save is written, so that all ranks get the same answer.
	Wait bool `json:"wait"`
}

// Filled says how far the borrowed buffer is filled, or why it never will be. It has no reply, and
// takes effect at once, so it may come before or after its Save.
type Filled struct {
	Size int64 `json:"size"`
	// Done says that all is filled, and right. No save that is Filling commits without it.
	Done    bool     `json:"done"`
	Failure *Failure `json:"failure"`
}

// SaveFolder stores a folder, and gets Saved. A file that comes with the request stays open
// until the reply, and so keeps a lock on the folder even if the client dies.
type SaveFolder struct {
	Status     trainstatus.Status `json:"status"`
	Background bool               `json:"background"`
	Folder     Path               `json:"folder"`
	Last       bool               `json:"last"`
	// Exempt names the tensors in its safetensors files that are not finite by design.
	Exempt []string `json:"exempt"`
	// These are as in Save.
	Findings []health.Finding `json:"findings"`
	Elapsed  Seconds          `json:"elapsed"`
}

// FailSave takes this rank's turn in a save, and fails it on all ranks.
type FailSave struct {
	Failure Failure `json:"failure"`
	// Hurry replies without waiting for the other ranks to reach that save.
	Hurry bool `json:"hurry"`
}

// Wait gets Saved once every save is in the store, and fails if the last one did.
type Wait struct{}

// Deadline says that the trainer has been asked to stop: after Grace, waits that make no progress
// are given up. Zero lifts that. It has no reply, and takes effect at once.
type Deadline struct {
	Grace Seconds `json:"grace"`
}

// AskLag gets a Lag, or nothing if the store is not behind.
type AskLag struct{}

// Load gets a Phase for each turn that the trainer has, and then Found.
type Load struct {
	// Selector is empty for the newest.
	Selector string `json:"selector"`
	// Folder, if set, takes the checkpoint's files, with no phases.
	Folder Path `json:"folder"`
	Merge  bool `json:"merge"`
}

// Rollback is Load, and makes every restart resume from that checkpoint.
type Rollback Load

// Watch gets Found with the next new checkpoint, or with none after the timeout. The first
// starts the watch, and later ones go on with it.
type Watch struct {
	After    int64   `json:"after"`
	Interval Seconds `json:"interval"`
	Timeout  Seconds `json:"timeout"`
}

// ReadValues gets the JSON that one rank saved, as the reply's body.
type ReadValues struct {
	Rank int `json:"rank"`
}

// ReadCatalog gets the Catalog.
type ReadCatalog struct{}

// ReadContents gets a StoredPart for each part of a checkpoint that holds no Python state.
type ReadContents struct{}

// ReadFile gets a StoredFile's bytes, as the reply's body.
type ReadFile struct {
	ID int `json:"id"`
}

// CheckBlocks fails if ReadBlocks would find another name, type or shape. It reads no tensor.
type CheckBlocks struct {
	Blocks Blocks `json:"blocks"`
}

// ReadBlocks grows the buffer to Size, starts to fill those blocks, and gets Lent.
type ReadBlocks struct {
	Blocks Blocks `json:"blocks"`
	Size   int64  `json:"size"`
	// Ahead is how many of the latest reads, this one included, may still be under way at the reply.
	Ahead int `json:"ahead"`
}

// Compare gets the first name of each pair whose two stored tensors differ.
type Compare struct {
	Pairs [][2]string `json:"pairs"`
}

// EndPhase ends the trainer's turn. After PhaseCapture it has blocks and a body, as a Save does.
type EndPhase struct {
	Failure *Failure `json:"failure"`
	Blocks  Blocks   `json:"blocks"`
}

// Blocks lists tensors, or pieces of them, that lie in the buffer. It is in
// columns, which both sides handle several times as fast as a list of objects.
type Blocks struct {
	Names     []string `json:"names"`
	Positions []int64  `json:"positions"`
	// FormIndexes point into Forms.
	FormIndexes []int  `json:"form_indexes"`
	Forms       []Form `json:"forms"`
}

// Each visits the blocks in order.
func (b Blocks) Each(visit func(name string, form *Form, position int64) error) error {
	if len(b.Positions) != len(b.Names) || len(b.FormIndexes) != len(b.Names) {
		return Usagef("the columns of the blocks differ in length")
	}
	for i, name := range b.Names {
		if b.FormIndexes[i] < 0 || b.FormIndexes[i] >= len(b.Forms) {
			return Usagef("tensor %q: there is no form %d", name, b.FormIndexes[i])
		}
		if err := visit(name, &b.Forms[b.FormIndexes[i]], b.Positions[i]); err != nil {
			return err
		}
	}
	return nil
}

// A Form is the type and shape of a block.
type Form struct {
	DType tensor.DType `json:"dtype"`
	Shape []int64      `json:"shape"`
	// Shard is nil for a whole tensor.
	Shard *tensor.Shard `json:"shard"`
	// Role matters only in a save.
	Role health.Role `json:"role"`
}

// KeepRules are by name, as [checkpoint.Policy.Set] takes them.
type KeepRules map[string]string

// Policy parses and checks the rules.
func (k KeepRules) Policy() (policy checkpoint.Policy, err error) {
	for name, text := range k {
		if err := policy.Set(name, text); err != nil {
			return policy, Usagef("keep.%s is %q: %w", name, text, err)
		}
	}
	return policy, AsUsage(policy.Validate())
}

// A Path travels in base64, since it need not be UTF-8.
type Path []byte

// Seconds is a duration.
type Seconds float64

// Duration saturates at about 30 years.
func (s Seconds) Duration() time.Duration {
	return time.Duration(max(-1e9, min(s, 1e9)) * Seconds(time.Second))
}
