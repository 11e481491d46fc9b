package convert

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// A Diff lists what differs between two checkpoints, and counts what does not.
// It compares contents, so compression, deltas and the number of ranks that saved
// a tensor or table make no difference.
type Diff struct {
	From    int64          `json:"from"`
	To      int64          `json:"to"`
	Status  []Change       `json:"status"`
	Parts   []Change       `json:"parts"`
	Files   []Change       `json:"files"`
	Values  []Change       `json:"values"`
	Tensors []TensorChange `json:"tensors"`
	Tables  []TableChange  `json:"tables"`

	SameFiles   int `json:"same_files"`
	SameTensors int `json:"same_tensors"`
	SameTables  int `json:"same_tables"`
}

// A Change names something that differs and describes it on the sides that have it.
type Change struct {
	Name   string     `json:"name"`
	Kind   ChangeKind `json:"change"`
	Before string     `json:"before,omitempty"`
	After  string     `json:"after,omitempty"`
}

// A ChangeKind says on which sides something exists.
type ChangeKind string

// The kinds of change.
const (
	Added   ChangeKind = "added"
	Removed ChangeKind = "removed"
	Changed ChangeKind = "changed"
)

// Empty reports whether the checkpoints hold the same.
func (d *Diff) Empty() bool {
	return len(d.Status)+len(d.Parts)+len(d.Files)+len(d.Values)+len(d.Tensors)+len(d.Tables) == 0
}

// Compare streams both checkpoints, verifying what it reads.
func Compare(ctx context.Context, from, to *checkpoint.Checkpoint) (*Diff, error) {
	d := &Diff{
		From: from.Info.Number, To: to.Info.Number,
		Status: compareText(statusFields(from.Info.Status), statusFields(to.Info.Status)),
		Parts:  compareText(partKinds(from), partKinds(to)),
		Files:  []Change{}, Values: []Change{}, Tensors: []TensorChange{}, Tables: []TableChange{},
	}
	// A Python state has in one part what others keep in several, so those are compared as one.
	var joinedBefore, joinedAfter []array
	isJoined := pystate.IsState(from) != pystate.IsState(to)
	for _, part := range unionOfKeys(partKinds(from), partKinds(to)) {
		before, errBefore := openPart(ctx, from, part)
		after, errAfter := openPart(ctx, to, part)
		if err := cmp.Or(errBefore, errAfter); err != nil {
			return nil, err
		}
		if isJoined {
			joinedBefore, joinedAfter = append(joinedBefore, before.takeAsState(from, part)...), append(joinedAfter, after.takeAsState(to, part)...)
		}
		err := d.compareValues(ctx, part, from.Source(part), to.Source(part))
		if err == nil {
			err = d.comparePart(ctx, part, before, after)
		}
		if err != nil {
			return nil, fmt.Errorf("part %s: %w", part, err)
		}
	}
	return d, d.compareArrays(ctx, joinedBefore, joinedAfter)
}

// takeAsState removes the arrays of a part of tensors, and names them as a Python state would.
func (p *partContents) takeAsState(c *checkpoint.Checkpoint, part string) (taken []array) {
	if src := c.Source(part); src == nil || src.Shares[0].Kind != tensor.Kind {
		return nil
	}
	taken, p.arrays = p.arrays, nil
	for i := 0; i < len(taken) && (part != pystate.TensorsPart || !pystate.IsState(c)); i++ {
		taken[i].names = arrayNames(pystate.TensorsPart, "", part+"."+taken[i].names[ownName])
	}
	return taken
}

// partContents is what there is to compare of a part. A missing part has nothing.
type partContents struct {
	files  map[string]*checkpoint.StoredFile // unless they encode tensors or a table
	arrays []array
	sparse *ps.Stored
}

func openPart(ctx context.Context, c *checkpoint.Checkpoint, part string) (p partContents, err error) {
	src := c.Source(part)
	switch {
	case src == nil:
		return p, nil
	case src.Shares[0].Kind == tableformat.SparseKind:
		p.sparse, err = ps.OpenStored(src)
	case src.Shares[0].Kind == tableformat.DenseKind || src.Shares[0].Kind == tensor.Kind:
		p.arrays, _, err = arraysOf(ctx, part, src, fileChoice{})
	default:
		p.files = map[string]*checkpoint.StoredFile{}
		for _, share := range src.Shares {
			for _, file := range share.Files {
				p.files[part+"/"+fileName(src, share, file)] = file
			}
		}
		// What is passed over, or only has the name of a safetensors file, is still compared as a file.
		isMisnamed := func(_ string, err error) bool { return errors.Is(err, checkpoint.ErrIncompatible) }
		p.arrays, _, err = arraysOf(ctx, part, src, fileChoice{canDoWithout: isMisnamed})
	}
	if err != nil {
		err = fmt.Errorf("checkpoint %d: part %s: %w", c.Info.Number, part, err)
	}
	return p, err
}

func (d *Diff) comparePart(ctx context.Context, part string, before, after partContents) error {
	if err := d.compareFiles(ctx, before.files, after.files); err != nil {
		return err
	}
	if before.sparse != nil || after.sparse != nil {
		if err := d.compareTables(ctx, part, before.sparse, after.sparse); err != nil {
			return err
		}
	}
	return d.compareArrays(ctx, before.arrays, after.arrays)
}

func unionOfKeys[V any](a, b map[string]V) []string {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	slices.Sort(keys)
	return slices.Compact(keys)
}

// changeOf describes what each side has under a name.
func changeOf[V any](name string, before, after map[string]V, describe func(V) string) Change {
	change := Change{Name: name, Kind: Changed}
	if v, ok := before[name]; ok {
		change.Before = describe(v)
	} else {
		change.Kind = Added
	}
	if v, ok := after[name]; ok {
		change.After = describe(v)
	} else {
		change.Kind = Removed
	}
	return change
}

func compareText(before, after map[string]string) []Change {
	changes := []Change{}
	for _, name := range unionOfKeys(before, after) {
		change := changeOf(name, before, after, func(text string) string { return text })
		if change.Kind != Changed || change.Before != change.After {
			changes = append(changes, change)
		}
	}
	return changes
}

func statusFields(s trainstatus.Status) map[string]string {
	fields := map[string]string{
		"epoch": fmt.Sprint(s.Epoch), "step": fmt.Sprint(s.Step),
		"examples": fmt.Sprint(s.Examples), "position": fmt.Sprint(s.Position),
	}
	if len(s.RNG) > 0 {
		fields["rng"] = fmt.Sprintf("%x", s.RNG)
	}
	for name, value := range s.Metrics {
		fields["metrics."+name] = strconv.FormatFloat(value, 'g', -1, 64)
	}
	for name, text := range s.Labels {
		fields["labels."+name] = text
	}
	return fields
}

func partKinds(c *checkpoint.Checkpoint) map[string]string {
	kinds := map[string]string{}
	for _, part := range c.Parts() {
		kinds[part] = c.Source(part).Shares[0].Kind
	}
	return kinds
}

func (d *Diff) compareFiles(ctx context.Context, before, after map[string]*checkpoint.StoredFile) error {
	for _, name := range unionOfKeys(before, after) {
		change := changeOf(name, before, after, func(f *checkpoint.StoredFile) string { return fmt.Sprint(f.Size(), " B") })
		if change.Kind == Changed && change.Before == change.After {
			same, err := sameContents(ctx, before[name], after[name])
			if err != nil {
				return err
			} else if same {
				d.SameFiles++
				continue
			}
		}
		d.Files = append(d.Files, change)
	}
	return nil
}

// sameContents compares two files of one size, and stops at the first difference.
func sameContents(ctx context.Context, a, b *checkpoint.StoredFile) (bool, error) {
	first, second := a.Open(ctx, 0, -1), b.Open(ctx, 0, -1)
	defer first.Close()
	defer second.Close()
	x, y := make([]byte, min(a.Size(), 64<<10)), make([]byte, min(a.Size(), 64<<10))
	for left := a.Size(); left > 0; left -= int64(len(x)) {
		n := min(left, int64(len(x)))
		_, errFirst := io.ReadFull(first, x[:n])
		_, errSecond := io.ReadFull(second, y[:n])
		if err := cmp.Or(errFirst, errSecond); err != nil || !bytes.Equal(x[:n], y[:n]) {
			return false, err
		}
	}
	return true, nil
}
