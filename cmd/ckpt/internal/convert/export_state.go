package convert

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/tensor"
)

// The parts of a Python state, which docs/reference/format.md describes.
const (
	tensorsPart    = "tensors"
	valuesPart     = "values"
	pretrainedPart = "pretrained"

	// tensorNamesFile, in pretrainedPart, lists the tensors that the model needs.
	tensorNamesFile = "ckpt_tensor_names.json"
)

var errNotPythonState = errors.New("it is not a Python state, or needs a newer release of ckpt")

func (m *model) takeFromState(ctx context.Context, c *checkpoint.Checkpoint, where string) error {
	stored, err := catalogByName(ctx, c.Source(tensorsPart))
	if err != nil {
		return err
	}

	topKeys := map[string]bool{}
	for _, share := range c.Source(valuesPart).Shares {
		paths, err := readTensorPaths(ctx, share)
		if err != nil {
			return err
		}
		for path, storedName := range paths {
			key, _, _ := strings.Cut(path, ".")
			topKeys[key] = true
			if name, isInside := strings.CutPrefix(path, where+"."); isInside {
				if err := m.addWeight(ctx, withoutWrappers(name), stored[storedName]); err != nil {
					return err
				}
			}
		}
	}
	if len(m.weights) == 0 {
		return fmt.Errorf("its state has no tensors below %q; --model may start with one of %q", where, slices.Sorted(maps.Keys(topKeys)))
	}
	return m.takePretrainedPart(ctx, c.Source(pretrainedPart), where)
}

// withoutWrappers drops what torch.compile adds to the names within a module.
func withoutWrappers(name string) string { return strings.ReplaceAll(name, "_orig_mod.", "") }

func (m *model) addWeight(ctx context.Context, name string, t *tensor.Stored) error {
	if t == nil {
		return fmt.Errorf("%s is not stored as a plain tensor", name)
	}
	known := m.weights[name].stored
	if known == nil || known == t {
		a := storedArray(tensorsPart, t)
		a.names[ownName] = name
		m.weights[name] = a
		return nil
	}
	return checkSameOnRanks(ctx, name,
		func(ctx context.Context, w io.Writer) error { return tensor.Concat(ctx, w, known) },
		func(ctx context.Context, w io.Writer) error { return tensor.Concat(ctx, w, t) })
}

func (m *model) takePretrainedPart(ctx context.Context, src *checkpoint.Source, where string) error {
	if src == nil {
		return nil
	}
	var needed []string
	for _, file := range src.Shares[0].Files {
		if file.Name() != tensorNamesFile {
			m.files[file.Name()] = file
		} else if err := readJSON(ctx, file, &needed); err != nil {
			return err
		}
	}
	for i, name := range needed {
		needed[i] = withoutWrappers(name)
	}
	if err := m.checkHas(needed); err != nil {
		return fmt.Errorf("below %q, %w; --model names another path", where, err)
	}
	return nil
}

// tensorPaths gives the stored name for each path in a state. Tied tensors have the same.
// It is empty for what may be a tensor that safetensors cannot hold.
type tensorPaths map[string]string

func readTensorPaths(ctx context.Context, values *checkpoint.Share) (tensorPaths, error) {
	var document struct {
		Format int `json:"format"`
		State  any `json:"state"`

		DCP        int            `json:"dcp"`
		DCPTensors map[string]any `json:"tensors"`
	}
	if len(values.Files) == 1 {
		if err := readJSON(ctx, values.Files[0], &document); err != nil {
			return nil, err
		}
	}
	if document.Format != 1 && document.Format != 2 && document.DCP != 1 {
		return nil, errNotPythonState
	}
	paths := tensorPaths{}
	paths.collect("", document.State)
	for name := range document.DCPTensors {
		paths[name] = name
	}
	return paths, nil
}

// collect adds the tensors at or below path, whose value is node.
func (p tensorPaths) collect(path string, node any) {
	below := func(key string) string { return strings.TrimPrefix(path+"."+key, ".") }
	items, _ := node.([]any)
	for i, item := range items {
		p.collect(below(strconv.Itoa(i)), item)
	}
	fields, _ := node.(map[string]any)
	for key, value := range fields {
		switch key {
		case "$tensor", "$dtensor", "$array":
			p[path], _ = value.(string)
			if fields["dtype"] != nil {
				p[path] = ""
			}
		case "$pickle", "$wrapper", "$sparse", "$lazy":
			p[path] = ""
		case "$tuple", "$deque":
			p.collect(path, value)
		case "$dict", "$ordered_dict", "$defaultdict", "$record":
			pairs, _ := value.([]any)
			for _, item := range pairs {
				if pair, _ := item.([]any); len(pair) == 2 {
					p.collect(below(fmt.Sprint(pair[0])), pair[1])
				}
			}
		default:
			p.collect(below(key), value)
		}
	}
}
