package tensor

import (
	"context"
	"io"
	"slices"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/safetensors"
	"github.com/ckpt/ckpt/internal/shards"
)

// Concat writes the bytes of the tensors to w, one after another, through a buffer
// of 32 MiB.
func Concat(ctx context.Context, w io.Writer, tensors ...*Stored) error {
	var total int64
	for _, t := range tensors {
		total += t.Size()
	}
	buffer, plan := mem.Aligned(int(min(total, 32<<20)))[:0], newPlan()
	flush := func() error {
		err := plan.run(ctx)
		if err == nil {
			_, err = w.Write(buffer)
		}
		buffer, plan = buffer[:0], newPlan()
		return err
	}
	for _, t := range tensors {
		for slab := range t.slabs(int64(cap(buffer))) {
			size := int(slab.Volume() * safetensors.Bits(string(t.DType)) / 8)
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
func (t *Stored) slabs(limit int64) func(yield func(shards.Box) bool) {
	bits := safetensors.Bits(string(t.DType))
	var cut func(b shards.Box, dim int, yield func(shards.Box) bool) bool
	cut = func(b shards.Box, dim int, yield func(shards.Box) bool) bool {
		if b.Volume()*bits <= limit*8 {
			return yield(b)
		}
		step := max(1, limit*8/(b.Volume()/b.Shape[dim]*bits))
		if step > 4 {
			step &^= 3 // four packed elements end on a byte
		}
		for at := int64(0); at < b.Shape[dim]; at += step {
			part := shards.Box{Offset: slices.Clone(b.Offset), Shape: slices.Clone(b.Shape)}
			part.Offset[dim], part.Shape[dim] = at, min(step, b.Shape[dim]-at)
			if !cut(part, dim+1, yield) {
				return false
			}
		}
		return true
	}
	return func(yield func(shards.Box) bool) { cut(shards.Whole(t.Shape), 0, yield) }
}
