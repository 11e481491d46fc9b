package cuda

import (
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/cuda/internal/driver"
	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
)

func (p *pass) Pull(keys [][]uint64, values [][]float32) error {
	b, staged, err := p.stage(keys, values)
	if err != nil {
		return err
	}
	if err := p.pull(b); err != nil {
		return err
	}
	for i := range values {
		copy(values[i], staged[i])
	}
	return nil
}

func (p *pass) Push(keys [][]uint64, gradients [][]float32, batchSize int) error {
	b, staged, err := p.stage(keys, gradients)
	if err != nil {
		return err
	}
	for i := range gradients {
		copy(staged[i], gradients[i])
	}
	return p.push(b, batchSize)
}

func (p *pass) PullDevice(input gpu.DeviceBatch) error {
	b, err := p.adopt(input)
	if err != nil {
		return err
	}
	return p.pull(b)
}

func (p *pass) PushDevice(input gpu.DeviceBatch, batchSize int) error {
	b, err := p.adopt(input)
	if err != nil {
		return err
	}
	return p.push(b, batchSize)
}

// stage copies keys to pinned memory, and returns room there for the values.
func (p *pass) stage(keys [][]uint64, values [][]float32) (*batch, [][]float32, error) {
	need := 0
	for i := range keys {
		need += len(keys[i])*8 + len(values[i])*4
	}
	rest, err := p.pinned(need)
	if err != nil {
		return nil, nil, err
	}
	slots, staged := make([]gpu.DeviceSlot, len(keys)), make([][]float32, len(keys))
	for i := range keys {
		slots[i] = gpu.DeviceSlot{Len: len(keys[i]), Keys: driver.Address(rest)}
		rest = rest[copy(rest, mem.Bytes(keys[i])):]
	}
	for i := range values {
		slots[i].Values = driver.Address(rest)
		staged[i], rest = engine.Carve[float32](rest, len(values[i]))
	}
	b := p.newBatch(slots)
	b.keyAt = func(slot, index int) (uint64, error) { return keys[slot][index], nil }
	return b, staged, nil
}

// pinned returns the staging memory, with room for so many bytes.
func (p *pass) pinned(need int) ([]byte, error) {
	if need <= len(p.staging) {
		return p.staging, nil
	}
	err := p.shards[0].Do(func(op *driver.Op) {
		op.FreePinned(p.staging)
		p.staging = op.AllocPinned(need + need/8)
	})
	if driver.Is(err, driver.OutOfMemory) {
		return nil, fmt.Errorf("%w: the batch needs %d bytes of pinned host memory", engine.ErrTooLarge, need)
	}
	return p.staging, err
}

// adopt takes a batch in device memory, to be used after its stream's work.
func (p *pass) adopt(input gpu.DeviceBatch) (*batch, error) {
	var home *shard
	for _, s := range p.shards {
		if slices.Contains(s.unreachable, input.Device) {
			return nil, fmt.Errorf("%s has no peer access to the batch on device %d: pass host slices instead", s.name(), input.Device)
		}
		if s.Ordinal == input.Device {
			home = s
		}
	}
	if home == nil {
		return nil, fmt.Errorf("%w: it is on device %d, which the cache does not use", engine.ErrBadBatch, input.Device)
	}
	b := p.newBatch(input.Slots)
	b.producer = home.Device
	b.keyAt = func(slot, index int) (uint64, error) {
		key := make([]uint64, 1)
		err := home.Do(func(op *driver.Op) { op.Download(mem.Bytes(key), b.slots[slot].keys+uint64(index)*8) })
		return key[0], err
	}

	// One stray access would end CUDA for the process, and the pass with it. The
	// last byte exposes both a host pointer and most lengths that are too long.
	stray, err := b.findStraySlot(home, (*driver.Op).CanUse)
	if err == nil && stray >= 0 {
		err = fmt.Errorf("%w: Slots[%d] is not all in memory that %s can use", engine.ErrBadBatch, stray, home.name())
	}
	for _, peer := range p.shards {
		if err != nil || peer.Ordinal == home.Ordinal {
			continue
		}
		stray, err = b.findStraySlot(peer, (*driver.Op).HasAccess)
		if err == nil && stray >= 0 {
			err = fmt.Errorf("%w: %s has no access to Slots[%d]. Memory from a pool, or from PyTorch's expandable_segments, is private to "+
				"its device: grant access with cuMemPoolSetAccess or cuMemSetAccess, or pass host slices", engine.ErrBadBatch, peer.name(), stray)
		}
	}
	if err != nil {
		return nil, err
	}
	return b, home.Do(func(op *driver.Op) { op.Mark(input.Stream) })
}

// findStraySlot returns the first slot that ends in memory which s may not use, or -1.
func (b *batch) findStraySlot(s *shard, mayUse func(*driver.Op, driver.Pointer) bool) (stray int, err error) {
	err = s.Do(func(op *driver.Op) {
		stray = slices.IndexFunc(b.slots, func(slot kernelSlot) bool {
			count := uint64(slot.count)
			return count > 0 && (!mayUse(op, slot.keys+count*8-1) || !mayUse(op, slot.values+count*uint64(slot.width)*4-1))
		})
	})
	return stray, err
}
