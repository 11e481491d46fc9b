package trainer

import (
	"context"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/tensor"
)

// compare returns the first name of each pair whose two tensors differ.
func (c *candidate) compare(ctx context.Context, pairs [][2]string) (different []string, err error) {
	if err := c.waitForCatalog(); err != nil {
		return nil, err
	}
	var left, right []*tensor.Stored
	var names []string
	for _, pair := range pairs {
		a, b := c.byName[pair[0]], c.byName[pair[1]]
		switch {
		case a == nil || b == nil:
			return nil, incompatible.Errorf("it lacks one of the tensors %q", pair)
		case a.DType != b.DType || !slices.Equal(a.Shape, b.Shape):
			different = append(different, pair[0])
		case a.Size() > 0:
			left, right, names = append(left, a), append(right, b), append(names, pair[0])
		}
	}
	inBytes, err := findDifferent(ctx, names, left, right)
	return append(different, inBytes...), err
}

// findDifferent reads each side once, as one stream, since small tensors share chunks.
func findDifferent(ctx context.Context, names []string, left, right []*tensor.Stored) (different []string, err error) {
	leftSums, err := checksums(ctx, left)
	if err != nil {
		return nil, err
	}
	rightSums, err := checksums(ctx, right)
	if err != nil {
		return nil, err
	}
	for i, name := range names {
		if leftSums[i] != rightSums[i] {
			different = append(different, name)
		}
	}
	return different, nil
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
