package tensor

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/safetensors"
)

const parallelFiles = 16

// A box is a block of a whole tensor. A nil offset is the origin.
type box struct{ offset, shape []int64 }

func (b box) start(dim int) int64 {
	if b.offset == nil {
		return 0
	}
	return b.offset[dim]
}

func (b box) volume() int64 {
	volume := int64(1)
	for _, extent := range b.shape {
		volume *= extent
	}
	return volume
}

func (b box) equal(other box) bool {
	for dim := range b.shape {
		if b.start(dim) != other.start(dim) || b.shape[dim] != other.shape[dim] {
			return false
		}
	}
	return true
}

func (b box) intersect(other box) box {
	both := box{make([]int64, len(b.shape)), make([]int64, len(b.shape))}
	for dim := range b.shape {
		both.offset[dim] = max(b.start(dim), other.start(dim))
		both.shape[dim] = max(0, min(b.start(dim)+b.shape[dim], other.start(dim)+other.shape[dim])-both.offset[dim])
	}
	return both
}

// index returns where an element of the whole lies among the elements of b.
func (b box) index(element []int64) int64 {
	var index int64
	for dim, at := range element {
		index = index*b.shape[dim] + at - b.start(dim)
	}
	return index
}

// eachRun visits the runs of b that are contiguous in both from and to, which
// contain it. Indexes and lengths count elements.
func (b box) eachRun(from, to box, visit func(fromIndex, toIndex, length int64)) {
	outer, length := len(b.shape), int64(1)
	for whole := true; whole && outer > 0; {
		outer--
		length *= b.shape[outer]
		whole = b.shape[outer] == from.shape[outer] && b.shape[outer] == to.shape[outer]
	}
	element := slices.Clone(b.offset)
	for range b.volume() / length {
		visit(from.index(element), to.index(element), length)
		for dim := outer - 1; dim >= 0; dim-- {
			element[dim]++
			if element[dim] < b.offset[dim]+b.shape[dim] {
				break
			}
			element[dim] = b.offset[dim]
		}
	}
}

// reads gathers ranges by file, so that a chunk shared by many is fetched once.
type reads map[*checkpoint.StoredFile][]checkpoint.Range

// add plans to fill data with a box of t.
func (r reads) add(t *Stored, want box, data []byte) error {
	for _, p := range t.pieces {
		if p.equal(want) {
			r[p.file] = append(r[p.file], checkpoint.Range{Offset: p.position, Data: data})
			return nil
		}
	}
	bits := safetensors.Bits(string(t.DType))
	var covered []box
	missing := want.volume()
	for _, p := range t.pieces {
		both := p.intersect(want)
		if both.volume() == 0 || slices.ContainsFunc(covered, both.equal) {
			continue // several ranks may hold the same shard
		}
		if slices.ContainsFunc(covered, func(other box) bool { return other.intersect(both).volume() > 0 }) {
			return incompatible.Errorf("the shards of tensor %q overlap", t.Name)
		}
		covered, missing = append(covered, both), missing-both.volume()
		both.eachRun(p.box, want, func(from, to, length int64) {
			r[p.file] = append(r[p.file], checkpoint.Range{Offset: p.position + from*bits/8, Data: data[to*bits/8:][:length*bits/8]})
		})
	}
	if missing > 0 {
		return incompatible.Errorf("the shards of tensor %q lack %d of the elements wanted", t.Name, missing)
	}
	return nil
}

func (r reads) run(ctx context.Context) error {
	files, ctx := errgroup.WithContext(ctx)
	files.SetLimit(parallelFiles)
	for file, ranges := range r {
		files.Go(func() error { return file.Read(ctx, ranges...) })
	}
	return files.Wait()
}
