package checkpoint

import (
	"context"
	"encoding/json"
	"io"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/health"
)

// A Part is one named piece of training state. A name has up to 100 letters,
// digits, '_', '-' and '.', and does not start with '.'.
type Part struct {
	Name  string
	State Snapshotter
}

// A Snapshotter is state that can be saved and loaded, each in two phases.
type Snapshotter interface {
	// Capture fixes what will be saved. Training pauses for it; the snapshot's
	// files are written afterwards. A blocking save whose delta turns out to have
	// a damaged base releases it, and captures again.
	Capture(ctx context.Context, req CaptureRequest) (*Snapshot, error)

	// Restore reads and checks src without changing live state. It returns read
	// errors wrapped, and wraps ErrIncompatible if src does not fit the state.
	Restore(ctx context.Context, src *Source) (*Staged, error)
}

// A Continuer is a Snapshotter that knows for itself which saved state it can build on,
// whichever Saver or Snapshotter saved that. It needs no Options.Deltas.
type Continuer interface {
	Snapshotter
	// Continues is given the Meta of this rank's share of the same part in the newest
	// checkpoint. If it returns true, Capture may be asked for a delta on that share. It is
	// given nil if the root is known to have no such share.
	Continues(previous json.RawMessage) bool
}

// A CaptureRequest says what kind of snapshot is wanted.
type CaptureRequest struct {
	// Async means training resumes before the files are written, so the snapshot
	// must not alias memory that changes.
	Async bool
	// Delta permits a snapshot of only what changed since the previous Capture
	// for the same Writer, which is then known to have been saved. It is set only
	// for a comparable Snapshotter, such as a pointer, that equals the previous save's,
	// or for a Continuer that has agreed.
	Delta bool
	// Writer identifies the Saver. State that tracks changes must write in full
	// when its previous Capture was for another.
	Writer string
	// Rank and WorldSize place this process among those that save together.
	Rank, WorldSize int
}

// A Snapshot is one rank's captured share of a part.
type Snapshot struct {
	// Kind names the encoding, such as "tensors", for tools and for Restore.
	Kind string
	// Meta is a small JSON value kept in the manifest. It may be nil.
	Meta json.RawMessage
	// Detail is a JSON value too long for every rank to put in the manifest. It is stored
	// beside this rank's files, for [Share.ReadDetail]. Using it takes format 2.
	Detail json.RawMessage
	// Delta marks a snapshot that needs the previous one. See CaptureRequest.
	Delta bool
	// Shared is set by state that is the same on all ranks and splits its writing
	// among them. It describes that state in a few bytes, and the save fails unless
	// every rank has the part and gives the same description.
	Shared string
	// Shards lists the blocks of larger arrays that this rank holds. The save fails
	// unless the ranks' shards cover each array, and overlap only as exact replicas.
	Shards []Shard
	// Findings are those that no file's Scan can make, such as replicas that differ.
	Findings []health.Finding
	// Files are written concurrently.
	Files []File
	// Ready, if set, returns once the Shards' Data is there. The save fails if it does.
	Ready func(context.Context) error
	// Release, if set, is called once when the files are no longer needed,
	// whether or not the save succeeded.
	Release func()
}

// A Shard is the block of a larger array that one rank saves.
type Shard struct {
	// Name and Type, which names its elements, are the array's, and Whole is its shape.
	Name, Type string
	Whole      []int64
	// Offset and Shape place the block in the array.
	Offset, Shape []int64
	// Data is the block's bytes, by which replicas are compared. They must not
	// change until Release.
	Data []byte
}

// A File is one file of a Snapshot.
type File struct {
	// Name is a relative slash-separated path. Any bytes but NUL are allowed.
	Name string
	// SizeHint is the expected size, or 0 if unknown.
	SizeHint int64
	// Write produces the contents. It is called again after a transient failure,
	// and must give the same bytes until Release. Large page-aligned slices reach
	// a local disk without being copied.
	Write func(ctx context.Context, w io.Writer) error
	// Stable lists memory that stays unchanged from its Write until Release, so that an upload need not copy it.
	Stable [][]byte
	// Scan, if set, returns what looks at the contents for values that are not finite.
	// Without it, only a safetensors file with the right SizeHint is looked at.
	Scan func() health.Scanner
}

// A Source is one part of a stored checkpoint, as Restore sees it.
type Source struct {
	// Shares holds what each rank saved, in rank order. Ranks that did not save
	// the part are absent; there is at least one share.
	Shares []*Share
	// Rank and WorldSize place this process among those that load together,
	// who need not be as many as saved.
	Rank, WorldSize int
}

// A Share is what one rank saved of one part.
type Share struct {
	Rank  int
	Kind  string
	Meta  json.RawMessage
	Files []*StoredFile // in the order of the snapshot
	// Base is the share that this delta builds on, or nil if this one is full.
	Base *Share

	stored *chunk.Share
}

// ReadDetail fetches the Detail of the snapshot, or returns nil if it had none.
func (s *Share) ReadDetail(ctx context.Context) (json.RawMessage, error) {
	if s.stored == nil {
		return nil, nil
	}
	return s.stored.ReadValue(ctx)
}

// Staged is restored state that is not live yet. Every field is optional.
// Exactly one of Apply and Discard is called.
type Staged struct {
	// Overwrite does work that can fail and that touches live state, such as
	// loading in place. It runs only once every part of every rank is staged.
	Overwrite func(ctx context.Context) error
	// Apply makes the state live, and cannot fail.
	Apply func()
	// Discard frees what was staged.
	Discard func()
}
