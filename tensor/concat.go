package tensor

import (
	"context"
	"io"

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
		for slab := range shards.Slabs(t.Shape, safetensors.Bits(string(t.DType)), int64(cap(buffer))) {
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
