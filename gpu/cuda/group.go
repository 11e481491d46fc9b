package cuda

import (
	"slices"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/cuda/internal/driver"
	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
)

// What only a cache in a group needs: gradients arrive summed, and batches travel through main memory.

func (p *pass) PushSums(sums engine.Sums) error {
	rest, err := p.pinned(len(sums.Widths)*(8+4) + len(sums.Values)*8)
	if err != nil {
		return err
	}
	stage := func(data []byte) driver.Pointer {
		address := driver.Address(rest)
		rest = rest[copy(rest, data):]
		return address
	}
	slots := make([]gpu.DeviceSlot, len(sums.Keys))
	for i, keys := range sums.Keys {
		slots[i] = gpu.DeviceSlot{Len: len(keys), Keys: stage(mem.Bytes(keys))}
	}
	values := stage(mem.Bytes(sums.Values))
	widths := stage(mem.Bytes(sums.Widths))
	b := p.newBatch(slots)
	b.keyAt = func(slot, index int) (uint64, error) { return sums.Keys[slot][index], nil }
	return p.train(b, func(s *shard, op *driver.Op, t table) {
		op.Launch("merge_sums", s.grid(slices.Max(b.counts)*sums.Stride, len(b.slots)),
			s.slots, s.rowAt, t.leaders, values, uint64(sums.Stride), widths, s.sums, uint64(p.sumsWidth()), s.widths)
	})
}

// Download copies a batch to main memory. Without withValues, it only makes room for those.
func (p *pass) Download(input gpu.DeviceBatch, withValues bool) (keys [][]uint64, values [][]float32, _ error) {
	b, err := p.adopt(input)
	if err != nil {
		return nil, nil, err
	}
	for _, slot := range b.slots {
		keys, values = append(keys, make([]uint64, slot.count)), append(values, make([]float32, slot.count*slot.width))
	}
	return keys, values, b.producer.Do(func(op *driver.Op) {
		op.After(b.producer)
		for i, slot := range b.slots {
			op.Download(mem.Bytes(keys[i]), slot.keys)
			if withValues {
				op.Download(mem.Bytes(values[i]), slot.values)
			}
		}
	})
}

// Upload writes the values of a batch that was downloaded.
func (p *pass) Upload(input gpu.DeviceBatch, values [][]float32) error {
	home := slices.IndexFunc(p.shards, func(s *shard) bool { return s.Ordinal == input.Device })
	return p.shards[home].Do(func(op *driver.Op) {
		for i, slot := range input.Slots {
			op.Upload(slot.Values, mem.Bytes(values[i]))
		}
		op.Sync()
	})
}
