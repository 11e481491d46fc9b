package tensor

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/parallel"
	"github.com/ckpt/ckpt/internal/safetensors"
	"github.com/ckpt/ckpt/internal/shards"
)

// A Stored is a tensor in a checkpoint, whole even if ranks saved it in shards.
type Stored struct {
	Name  string
	DType DType
	Shape []int64

	// One that was saved whole has a place. One in shards has a cut, among the holders.
	place
	cut     *shards.Cut
	holders []*holder
}

// Size returns the tensor's length in bytes.
func (t *Stored) Size() int64 { return mustSize(t.DType, t.Shape) }

// Catalog lists the tensors of a part, sorted by name, reading only headers. It
// finds those of a Scope, and those in the *.safetensors files of any other part.
func Catalog(ctx context.Context, src *checkpoint.Source) ([]*Stored, error) {
	stored, err := catalog(ctx, src, nil)
	return slices.SortedFunc(maps.Values(stored), func(a, b *Stored) int { return strings.Compare(a.Name, b.Name) }), err
}

// catalog need not parse a header that equals one of the expected files'.
func catalog(ctx context.Context, src *checkpoint.Source, expected []*file) (map[string]*Stored, error) {
	var holders []*holder
	var files []*checkpoint.StoredFile
	for _, share := range src.Shares {
		h, others, err := newHolder(share)
		if err != nil {
			return nil, err
		}
		if h != nil {
			holders = append(holders, h)
		}
		files = append(files, slices.DeleteFunc(others, func(f *checkpoint.StoredFile) bool {
			return !strings.HasSuffix(strings.ToLower(f.Name()), extension)
		})...)
	}
	sharded, err := joinShards(ctx, holders)
	if err != nil {
		return nil, err
	}
	stored := make(map[string]*Stored, len(sharded))
	for _, t := range sharded {
		stored[t.Name] = t
	}
	if err := addWholeTensors(ctx, stored, files, expected); err != nil {
		return nil, err
	}
	return stored, nil
}

func addWholeTensors(ctx context.Context, stored map[string]*Stored, files []*checkpoint.StoredFile, expected []*file) error {
	headers := make([][]safetensors.Entry, len(files))
	err := parallel.Each(ctx, parallelFiles, len(files), func(ctx context.Context, i int) (err error) {
		headers[i], err = readHeader(ctx, files[i], expected)
		return err
	})
	if err != nil {
		return err
	}
	for i, entries := range headers {
		tensors := make([]Stored, len(entries))
		for j, e := range entries {
			if other := stored[e.Name]; other != nil {
				return incompatible.Errorf("tensor %q is in both %s and %q", e.Name, other.describePlace(), files[i].Name())
			}
			tensors[j] = Stored{Name: e.Name, DType: DType(e.DType), Shape: e.Shape, place: place{files[i], e.Offset}}
			stored[e.Name] = &tensors[j]
		}
	}
	return nil
}

func (t *Stored) describePlace() string {
	if t.cut != nil {
		return "shards"
	}
	return strconv.Quote(t.file.Name())
}

func readHeader(ctx context.Context, stored *checkpoint.StoredFile, expected []*file) ([]safetensors.Entry, error) {
	likely := &file{header: make([]byte, 64<<10)}
	if i := slices.IndexFunc(expected, func(f *file) bool { return f.name == stored.Name() && f.size == stored.Size() }); i >= 0 {
		likely = expected[i]
	}
	header := make([]byte, min(int64(len(likely.header)), stored.Size()))
	if err := stored.Read(ctx, checkpoint.Range{Data: header}); err != nil {
		return nil, err
	}
	if likely.entries != nil && bytes.Equal(header, likely.header) {
		return likely.entries, nil
	}
	size, err := safetensors.HeaderSize(header, stored.Size())
	if size > int64(len(header)) {
		header = make([]byte, size)
		if err := stored.Read(ctx, checkpoint.Range{Data: header}); err != nil {
			return nil, err
		}
	}
	var entries []safetensors.Entry
	if err == nil {
		entries, err = parseHeader(header[:size], stored.Size())
	}
	if err != nil {
		return nil, incompatible.Errorf("%q: %w", stored.Name(), err)
	}
	return entries, nil
}
