package agent

import (
	"context"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/tensor"
)

// A candidate is a checkpoint that a load is trying.
type candidate struct {
	values, tensors *checkpoint.Source
	catalog         []*tensor.Stored // nil until it is needed
}

type storedTensor struct {
	Name  string       `json:"name"`
	DType tensor.DType `json:"dtype"`
	Shape []int64      `json:"shape"`
}

func (c *candidate) readValues(ctx context.Context, rank int) (reply, error) {
	if rank < 0 || rank >= len(c.values.Shares) {
		return reply{}, usagef("the checkpoint has no rank %d", rank)
	}
	share := c.values.Shares[rank]
	if share.Kind != valuesKind || len(share.Files) != 1 || share.Files[0].Size() > maxFramePart {
		return reply{}, incompatible.Errorf("part %q does not hold the values of a Python state", valuesPart)
	}
	body := make([]byte, share.Files[0].Size())
	if err := share.Files[0].Read(ctx, checkpoint.Range{Data: body}); err != nil {
		return reply{}, err
	}
	return reply{body: body}, nil
}

func (c *candidate) readCatalog(ctx context.Context) (err error) {
	if c.catalog == nil {
		c.catalog, err = tensor.Catalog(ctx, c.tensors)
	}
	return err
}

func (c *candidate) listTensors(ctx context.Context) (reply, error) {
	if err := c.readCatalog(ctx); err != nil {
		return reply{}, err
	}
	var result reply
	for _, t := range c.catalog {
		result.Tensors = append(result.Tensors, storedTensor{t.Name, t.DType, append([]int64{}, t.Shape...)})
	}
	return result, nil
}

// readBlocks fills the memory, which is the trainer's staging copy.
func (c *candidate) readBlocks(ctx context.Context, b blocks, memory []byte) error {
	scopes, err := b.scopes(memory)
	if err != nil {
		return err
	}
	for _, scope := range scopes {
		scope.InPlace, scope.AllowExtra = true, true
		staged, err := scope.Restore(ctx, c.tensors)
		if err != nil {
			return err
		}
		if err := staged.Overwrite(ctx); err != nil {
			return err
		}
	}
	return nil
}

// compare returns the first name of each pair whose two tensors differ.
func (c *candidate) compare(ctx context.Context, pairs [][2]string) (reply, error) {
	if err := c.readCatalog(ctx); err != nil {
		return reply{}, err
	}
	var result reply
	var left, right []*tensor.Stored
	for _, pair := range pairs {
		a, b := c.find(pair[0]), c.find(pair[1])
		switch {
		case a == nil || b == nil:
			return reply{}, incompatible.Errorf("it lacks one of the tensors %q", pair)
		case a.DType != b.DType || !slices.Equal(a.Shape, b.Shape):
			result.Different = append(result.Different, a.Name)
		case a.Size() > 0:
			left, right = append(left, a), append(right, b)
		}
	}
	different, err := findDifferent(ctx, left, right)
	result.Different = append(result.Different, different...)
	return result, err
}

func (c *candidate) find(name string) *tensor.Stored {
	i, found := slices.BinarySearchFunc(c.catalog, name, func(t *tensor.Stored, name string) int { return strings.Compare(t.Name, name) })
	if !found {
		return nil
	}
	return c.catalog[i]
}

// findDifferent reads each side once, as one stream, since small tensors share chunks.
func findDifferent(ctx context.Context, left, right []*tensor.Stored) (names []string, err error) {
	leftSums, err := checksums(ctx, left)
	if err != nil {
		return nil, err
	}
	rightSums, err := checksums(ctx, right)
	if err != nil {
		return nil, err
	}
	for i, t := range left {
		if leftSums[i] != rightSums[i] {
			names = append(names, t.Name)
		}
	}
	return names, nil
}

// checksums takes tensors that are not empty.
func checksums(ctx context.Context, tensors []*tensor.Stored) ([]xxh3.Uint128, error) {
	w := &checksumWriter{tensors: tensors}
	err := tensor.Concat(ctx, w, tensors...)
	return w.sums, err
}

// A checksumWriter takes the bytes of tensors, one after another, and sums each.
type checksumWriter struct {
	tensors []*tensor.Stored
	sums    []xxh3.Uint128
	current xxh3.Hasher
	hashed  int64 // of the current tensor
}

func (w *checksumWriter) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		size := w.tensors[len(w.sums)].Size()
		n := min(int64(len(rest)), size-w.hashed)
		_, _ = w.current.Write(rest[:n]) // cannot fail
		rest, w.hashed = rest[n:], w.hashed+n
		if w.hashed == size {
			w.sums, w.hashed = append(w.sums, w.current.Sum128()), 0
			w.current.Reset()
		}
	}
	return len(p), nil
}
