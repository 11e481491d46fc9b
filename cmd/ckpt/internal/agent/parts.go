package agent

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/tensor"
)

// A Python state is stored as two parts.
const (
	tensorsPart = "tensors"
	valuesPart  = "values"
	// A third, which only an export reads, may hold a model's configuration and tokenizer.
	pretrainedPart = "pretrained"

	// The values are laid out as checkpoint.JSON does, so that it can load them.
	valuesKind = "json"
	valuesFile = "value.json"
)

// sharedTensors is a scope over the shared memory, which is frozen already.
type sharedTensors struct {
	*tensor.Scope
	shared string
	fill   *fill // nil if the memory is filled
	// hold keeps the memory from the trainer until the function that it returns is called.
	hold func() (release func())
}

// Capture asks the scope for all that it holds, as if it were alone: the trainer has
// dealt the replicated tensors among the ranks, so as to copy only its own.
func (t sharedTensors) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	snapshot, err := t.Scope.Capture(ctx, checkpoint.CaptureRequest{Writer: req.Writer, WorldSize: 1})
	if err != nil {
		return nil, err
	}
	if t.fill != nil && len(snapshot.Shards) > 0 {
		// The Saver checksums shards straight from the memory.
		if err := t.fill.waitForAll(ctx); err != nil {
			return nil, err
		}
	}
	snapshot.Shared, snapshot.Release = t.shared, t.hold()
	if t.fill != nil {
		for i, file := range snapshot.Files {
			snapshot.Files[i].Write = func(ctx context.Context, w io.Writer) error {
				return file.Write(ctx, t.fill.follow(ctx, w))
			}
		}
	}
	return snapshot, nil
}

// values is the JSON text of all that is not a tensor.
type values []byte

func (v values) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	write := func(_ context.Context, w io.Writer) error {
		var indented bytes.Buffer
		if err := json.Indent(&indented, v, "", " "); err != nil {
			return usagef("the values are not JSON: %v", err)
		}
		_, err := indented.WriteTo(w)
		return err
	}
	return &checkpoint.Snapshot{Kind: valuesKind, Files: []checkpoint.File{{Name: valuesFile, Write: write}}}, nil
}

func (values) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return nil, usagef("values are loaded through the trainer")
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
