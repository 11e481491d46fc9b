package convert

import (
	"context"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/safetensors"
)

// ListTensors lists a part's tensors by name, reading only headers, and tells what it
// passed over. Files that do not form one model are a checkpoint.ErrIncompatible.
func ListTensors(ctx context.Context, part string, src *checkpoint.Source) (tensors []safetensors.Entry, notes []string, err error) {
	arrays, notes, err := arraysOf(ctx, part, src, fileChoice{})
	if err != nil {
		return nil, nil, err
	}
	named := byName(arrays, ownName)
	for _, a := range arrays {
		if last := named[a.names[ownName]]; last.file != a.file {
			return nil, nil, incompatible.Errorf("tensor %q is in both %q and %q", a.names[ownName], a.file, last.file)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(named)) {
		tensors = append(tensors, named[name].entry(ownName))
	}
	return tensors, notes, nil
}
