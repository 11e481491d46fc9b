package convert

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
	"github.com/ckpt/ckpt/tensor"
)

const (
	// pretrainedPart is the third part of a Python state, which docs/reference/format.md describes.
	pretrainedPart = "pretrained"
	// tensorNamesFile, in pretrainedPart, lists the tensors that the model needs.
	tensorNamesFile = "ckpt_tensor_names.json"
)

func (m *model) takeFromState(ctx context.Context, c *checkpoint.Checkpoint, where string) error {
	needed, err := m.takePretrainedPart(ctx, c.Source(pretrainedPart))
	if err != nil {
		return err
	}
	stored, err := catalogByName(ctx, c.Source(pystate.TensorsPart))
	if err != nil {
		return err
	}
	topKeys, hasAny := map[string]bool{}, false
	for _, share := range c.Source(pystate.ValuesPart).Shares {
		leaves, err := pystate.Read(ctx, share)
		if err != nil {
			return err
		}
		for path, storedName := range leaves.Tensors {
			key, _, _ := strings.Cut(path, ".")
			name, isInside := strings.CutPrefix(path, where+".")
			topKeys[key], hasAny, name = true, hasAny || isInside, withoutWrappers(name)
			if _, isNeeded := slices.BinarySearch(needed, name); !isInside || m.adapters != nil && !isNeeded {
				continue
			}
			if err := m.addWeight(ctx, name, stored[storedName]); err != nil {
				return err
			}
		}
	}
	if !hasAny {
		return fmt.Errorf("its state has no tensors below %q; --model may start with one of %q", where, slices.Sorted(maps.Keys(topKeys)))
	}
	if err := m.checkHas(needed); err != nil {
		return fmt.Errorf("below %q, %w; --model names another path", where, err)
	}
	return nil
}

// withoutWrappers drops what torch.compile adds to the names within a module.
func withoutWrappers(name string) string { return strings.ReplaceAll(name, "_orig_mod.", "") }

func (m *model) addWeight(ctx context.Context, name string, t *tensor.Stored) error {
	if t == nil {
		return fmt.Errorf("%s is not stored as a plain tensor", name)
	}
	known := m.weights[name].stored
	if known == nil || known == t {
		a := storedArray(pystate.TensorsPart, t)
		a.names[ownName] = name
		m.weights[name] = a
		return nil
	}
	return checkSameOnRanks(ctx, name,
		func(ctx context.Context, w io.Writer) error { return tensor.Concat(ctx, w, known) },
		func(ctx context.Context, w io.Writer) error { return tensor.Concat(ctx, w, t) })
}

// takePretrainedPart returns the names of the tensors that the model needs, sorted.
func (m *model) takePretrainedPart(ctx context.Context, src *checkpoint.Source) (needed []string, err error) {
	if src == nil {
		return nil, nil
	}
	for _, file := range src.Shares[0].Files {
		switch file.Name() {
		case tensorNamesFile:
			err = readJSON(ctx, file, &needed)
		case adapterNamesFile:
			m.adapters, err = readAdapters(ctx, file)
		default:
			m.files[file.Name()] = file
		}
		if err != nil {
			return nil, err
		}
	}
	for i, name := range needed {
		needed[i] = withoutWrappers(name)
	}
	return slices.Sorted(slices.Values(append(needed, m.adapters.needed()...))), nil
}
