package tensor

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"maps"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/safetensors"
)

// A Stored is a tensor in a checkpoint, whole even if ranks saved it in shards.
type Stored struct {
	Name  string
	DType DType
	Shape []int64

	pieces []piece
}

type piece struct {
	box
	file     *checkpoint.StoredFile
	position int64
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
	stored := map[string]*Stored{}
	var files []*checkpoint.StoredFile
	for _, share := range src.Shares {
		unlisted, err := addShards(stored, share)
		if err != nil {
			return nil, err
		}
		files = append(files, unlisted...)
	}
	headers := make([][]safetensors.Entry, len(files))
	readers, ctx := errgroup.WithContext(ctx)
	readers.SetLimit(parallelFiles)
	for i, file := range files {
		readers.Go(func() (err error) {
			headers[i], err = readHeader(ctx, file, expected)
			return err
		})
	}
	if err := readers.Wait(); err != nil {
		return nil, err
	}
	for i, entries := range headers {
		tensors, pieces := make([]Stored, len(entries)), make([]piece, len(entries))
		for j, e := range entries {
			if other := stored[e.Name]; other != nil {
				return nil, incompatible.Errorf("tensor %q is in both %q and %q", e.Name, other.pieces[0].file.Name(), files[i].Name())
			}
			pieces[j] = piece{box{shape: e.Shape}, files[i], e.Offset}
			tensors[j] = Stored{e.Name, DType(e.DType), e.Shape, pieces[j : j+1 : j+1]}
			stored[e.Name] = &tensors[j]
		}
	}
	return stored, nil
}

// addShards adds what the share's Meta lists, and returns its other tensor files.
func addShards(stored map[string]*Stored, share *checkpoint.Share) ([]*checkpoint.StoredFile, error) {
	var meta shareMeta
	if share.Kind == Kind && share.Meta != nil {
		if err := json.Unmarshal(share.Meta, &meta); err != nil {
			return nil, incompatible.Errorf("list of shards: %v", err)
		}
	}
	listed := map[*checkpoint.StoredFile]bool{}
	for _, shard := range meta.Shards {
		i := slices.IndexFunc(share.Files, func(f *checkpoint.StoredFile) bool { return f.Name() == shard.File })
		if err := shard.check(shard.DType, shard.Shape); err != nil || i < 0 {
			return nil, incompatible.Errorf("rank %d's shard of tensor %q is invalid", share.Rank, shard.Name)
		}
		t := stored[shard.Name]
		if t == nil {
			t = &Stored{Name: shard.Name, DType: shard.DType, Shape: shard.Whole}
			stored[shard.Name] = t
		} else if t.DType != shard.DType || !slices.Equal(t.Shape, shard.Whole) {
			return nil, incompatible.Errorf("ranks disagree on the type or shape of tensor %q", shard.Name)
		}
		t.pieces = append(t.pieces, piece{box{shard.Offset, shard.Shape}, share.Files[i], shard.Position})
		listed[share.Files[i]] = true
	}
	return slices.DeleteFunc(slices.Clone(share.Files), func(f *checkpoint.StoredFile) bool {
		return listed[f] || !strings.HasSuffix(strings.ToLower(f.Name()), extension)
	}), nil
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

// Concat writes the bytes of the tensors to w, one after another, through a buffer
// of 32 MiB.
func Concat(ctx context.Context, w io.Writer, tensors ...*Stored) error {
	var total int64
	for _, t := range tensors {
		total += t.Size()
	}
	buffer, plan := mem.Aligned(int(min(total, 32<<20)))[:0], reads{}
	flush := func() error {
		err := plan.run(ctx)
		if err == nil {
			_, err = w.Write(buffer)
		}
		buffer, plan = buffer[:0], reads{}
		return err
	}
	for _, t := range tensors {
		for slab := range t.slabs(int64(cap(buffer))) {
			size := int(slab.volume() * safetensors.Bits(string(t.DType)) / 8)
			if size > cap(buffer)-len(buffer) {
				if err := flush(); err != nil {
					return err
				}
			}
			buffer = buffer[:len(buffer)+size]
			if err := plan.add(t, slab, buffer[len(buffer)-size:]); err != nil {
				return err
			}
		}
	}
	return flush()
}

// slabs cuts t into consecutive boxes of at most limit bytes.
func (t *Stored) slabs(limit int64) func(yield func(box) bool) {
	bits := safetensors.Bits(string(t.DType))
	var cut func(b box, dim int, yield func(box) bool) bool
	cut = func(b box, dim int, yield func(box) bool) bool {
		if b.volume()*bits <= limit*8 {
			return yield(b)
		}
		step := max(1, limit*8/(b.volume()/b.shape[dim]*bits))
		if step > 4 {
			step &^= 3 // four packed elements end on a byte
		}
		for at := int64(0); at < b.shape[dim]; at += step {
			part := box{slices.Clone(b.offset), slices.Clone(b.shape)}
			part.offset[dim], part.shape[dim] = at, min(step, b.shape[dim]-at)
			if !cut(part, dim+1, yield) {
				return false
			}
		}
		return true
	}
	return func(yield func(box) bool) { cut(box{make([]int64, len(t.Shape)), t.Shape}, 0, yield) }
}
