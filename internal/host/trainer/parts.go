package trainer

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/buffers"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/tensor"
)

// A Python state is stored as two parts.
const (
	tensorsPart = "tensors"
	valuesPart  = "values"

	// The values are laid out as checkpoint.JSON does, so that it can load them.
	valuesKind = "json"
	valuesFile = "value.json"
	// Nobody reads a longer text by eye, and indenting it would take a second copy.
	maxIndentedSize = 1 << 20
)

// StateParts wraps the buffer without a copy, unless mustDetach asks for one that frees the buffer for the next saves.
func (t *Trainer) StateParts(args *wire.Save, text []byte, mustDetach bool) ([]checkpoint.Part, error) {
	scope, err := t.Buffer.Scope(args.Blocks)
	if err != nil {
		return nil, err
	}
	tensors := sharedTensors{Scope: scope, buffer: t.Buffer, args: args}
	if mustDetach {
		tensors.onNoRoom = func(err error) {
			t.Logger.Warn("there is no room for a second copy of the state, so saves to memory are skipped until this checkpoint is written", "error", err)
		}
	}
	if args.Filling {
		tensors.fill = t.Buffer.Fill()
	}
	return []checkpoint.Part{{Name: tensorsPart, State: examined{Snapshotter: tensors, findings: args.Findings}}, {Name: valuesPart, State: values(text)}}, nil
}

// PretrainedPart holds a model's configuration and tokenizer, for an export.
func PretrainedPart(contents map[string][]byte) checkpoint.Part {
	return checkpoint.Part{Name: "pretrained", State: files(contents)}
}

// FolderPart is a folder as `ckpt commit` stores it.
func FolderPart(path string, merge bool) checkpoint.Part {
	return checkpoint.Part{Name: checkpoint.DirPart, State: checkpoint.Dir{Path: path, Merge: merge}}
}

// FailingPart lets a rank take part in a save or load, and fail it on all ranks.
func FailingPart(err error) checkpoint.Part {
	return checkpoint.Part{Name: valuesPart, State: failing{err}}
}

type failing struct{ err error }

func (f failing) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	return nil, f.err
}

func (f failing) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return nil, f.err
}

// sharedTensors is a scope over the buffer, which is frozen already.
type sharedTensors struct {
	*tensor.Scope
	buffer *buffers.Buffer
	args   *wire.Save
	fill   *buffers.Fill // nil if the buffer is filled
	// onNoRoom is set for a save that should read a copy of the buffer, and hears why it cannot.
	onNoRoom func(error)
}

func (t sharedTensors) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	if t.onNoRoom == nil {
		return t.capture(ctx, req, t.buffer.Hold())
	}
	private, free, err := t.buffer.Detach(t.fill)
	if err != nil {
		t.onNoRoom(err)
		return t.capture(ctx, req, t.buffer.Hold())
	}
	t.fill = private.Fill()
	t.Scope, err = private.Scope(t.args.Blocks)
	if err != nil {
		free()
		return nil, err
	}
	return t.capture(ctx, req, free)
}

// capture asks the scope for all that it holds, as if it were alone: the trainer has
// dealt the replicated tensors among the ranks, so as to copy only its own.
func (t sharedTensors) capture(ctx context.Context, req checkpoint.CaptureRequest, release func()) (*checkpoint.Snapshot, error) {
	snapshot, err := t.Scope.Capture(ctx, checkpoint.CaptureRequest{Writer: req.Writer, WorldSize: 1})
	if err != nil {
		release()
		return nil, err
	}
	snapshot.Shared, snapshot.Release = t.args.Shared, release
	if t.fill != nil {
		snapshot.Ready = t.fill.WaitUntilDone
		for i, file := range snapshot.Files {
			snapshot.Files[i].Write = func(ctx context.Context, w io.Writer) error {
				return file.Write(ctx, t.fill.Follow(ctx, w))
			}
		}
	}
	return snapshot, nil
}

// values is the JSON text of all that is not a tensor.
type values []byte

func (v values) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	write := func(_ context.Context, w io.Writer) error {
		if len(v) > maxIndentedSize && json.Valid(v) {
			_, err := w.Write(v)
			return err
		}
		var indented bytes.Buffer
		if err := json.Indent(&indented, v, "", " "); err != nil {
			return wire.Usagef("the values are not JSON: %v", err)
		}
		_, err := indented.WriteTo(w)
		return err
	}
	return &checkpoint.Snapshot{Kind: valuesKind, Files: []checkpoint.File{{Name: valuesFile, Write: write}}}, nil
}

func (values) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return nil, wire.Usagef("values are loaded through the trainer")
}

// files are contents by name.
type files map[string][]byte

func (f files) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	snapshot := &checkpoint.Snapshot{Kind: "files"}
	for _, name := range slices.Sorted(maps.Keys(f)) {
		write := func(_ context.Context, w io.Writer) error {
			_, err := w.Write(f[name])
			return err
		}
		snapshot.Files = append(snapshot.Files, checkpoint.File{Name: name, SizeHint: int64(len(f[name])), Write: write})
	}
	return snapshot, nil
}

func (files) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return nil, errors.ErrUnsupported
}
