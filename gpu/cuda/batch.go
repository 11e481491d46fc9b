package cuda

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/cuda/internal/driver"
	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
)

// A batch is input that every device can read. Each looks at all the keys and
// handles those it owns, so no atomic operation crosses devices.
type batch struct {
	slots      []kernelSlot
	counts     []int // the keys in each slot
	mostValues int   // the floats in the largest slot
	// producer is the device whose marked stream makes the batch, if any.
	producer *driver.Device
	// keyAt fetches a key for an error message.
	keyAt func(slot, index int) (uint64, error)
}

func (p *pass) newBatch(slots []gpu.DeviceSlot) *batch {
	b, first := &batch{}, 0
	for i, slot := range slots {
		width := p.config.Slots[i].Width()
		b.slots = append(b.slots, kernelSlot{
			keys: slot.Keys, values: slot.Values,
			count: uint32(slot.Len), first: uint32(first), width: uint32(width), id: float32(p.config.Slots[i].ID),
		})
		b.counts = append(b.counts, slot.Len)
		b.mostValues = max(b.mostValues, slot.Len*width)
		first += slot.Len
	}
	return b
}

func (p *pass) pull(b *batch) error {
	fault, err := p.lookUp(b, false, func(s *shard, op *driver.Op, t table) {
		op.Launch("gather", s.grid(b.mostValues, len(b.slots)), s.slots, s.rowAt, t.rows, uint64(p.rowWidth))
	})
	if err != nil {
		return err
	}
	return b.describe(fault)
}

func (p *pass) push(b *batch, batchSize int) error {
	scale := uint64(math.Float32bits(engine.GradientScale(batchSize)))
	limit := uint64(math.Float32bits(engine.Limit(engine.Total(b.counts))))
	return p.train(b, func(s *shard, op *driver.Op, t table) {
		op.Launch("merge", s.grid(b.mostValues, len(b.slots)), s.slots, s.rowAt, t.leaders, scale, limit, s.sums, uint64(p.sumsWidth()), s.widths, s.fault)
	})
}

// train changes no row until every device has merged the whole batch, and found it sound.
func (p *pass) train(b *batch, merge func(*shard, *driver.Op, table)) error {
	fault, err := p.lookUp(b, true, merge)
	if err != nil {
		return err
	}
	var commit uint64
	if fault == engine.NoFault {
		commit = 1
	}
	err = p.run(func(s *shard, op *driver.Op) {
		t := p.tables[s.number]
		op.Launch("apply", s.grid(slices.Max(b.counts), len(b.slots)),
			s.slots, s.rowAt, t.leaders, s.sums, uint64(p.sumsWidth()), s.widths, s.model, t.rows, uint64(p.rowWidth), commit)
	}, func(_ *shard, op *driver.Op) { op.Sync() })
	if err != nil {
		return err
	}
	return b.describe(fault)
}

// lookUp translates the keys on every device, runs then, waits, and returns the
// smallest fault.
func (p *pass) lookUp(b *batch, electLeaders bool, then func(*shard, *driver.Op, table)) (engine.Fault, error) {
	for _, s := range p.shards {
		if err := s.reserve(engine.Total(b.counts), p.sumsWidth()); err != nil {
			return 0, err
		}
	}
	faults := make([]engine.Fault, len(p.shards))
	err := p.run(func(s *shard, op *driver.Op) {
		t := p.tables[s.number]
		var leaders driver.Pointer
		if electLeaders {
			leaders = t.leaders
		}
		op.Upload(s.slots, mem.Bytes(b.slots))
		op.Fill(s.fault, noneByte, 8)
		if b.producer != nil {
			op.After(b.producer)
		}
		op.Launch("look_up", s.grid(slices.Max(b.counts), len(b.slots)),
			s.slots, t.index, uint64(t.buckets), uint64(s.number), uint64(len(p.shards)), s.rowAt, leaders, s.fault)
		then(s, op, t)
	}, func(s *shard, op *driver.Op) {
		op.Download(mem.Bytes(faults[s.number:][:1]), s.fault)
	})
	return slices.Min(faults), err
}

// run starts work on every device and then waits on each. It waits even after
// an error, so that no kernel is left using the caller's memory.
func (c *cluster) run(start, wait func(*shard, *driver.Op)) error {
	if c.broken != nil {
		return fmt.Errorf("the devices cannot train after an earlier failure: %w", c.broken)
	}
	c.broken = cmp.Or(c.each(start), c.each(wait))
	return c.broken
}

func (c *cluster) sumsWidth() int { return engine.Embedding + c.config.Rule.Dim }

// reserve makes working space for a batch. Between pushes it is all zero.
func (s *shard) reserve(keys, sumsWidth int) error {
	if keys <= s.capacity {
		return nil
	}
	err := s.Do(func(op *driver.Op) { op.Free(s.sums) })
	s.capacity, s.sums = 0, 0
	if err != nil {
		return err
	}
	capacity := keys + keys/8 // batches vary a little
	sumsBytes := capacity * sumsWidth * 8
	s.sums, err = s.alloc(sumsBytes+2*capacity*4, fmt.Sprintf("a batch of %d keys", keys))
	if err != nil {
		return err
	}
	s.widths = s.sums + uint64(sumsBytes)
	s.rowAt = s.widths + uint64(capacity*4)
	if err := s.Do(func(op *driver.Op) { op.Fill(s.sums, 0, sumsBytes+capacity*4) }); err != nil {
		return err
	}
	s.capacity = capacity
	return nil
}

func (b *batch) describe(fault engine.Fault) error {
	if fault == engine.NoFault {
		return nil
	}
	key, err := b.keyAt(fault.Locate(b.counts))
	if err != nil {
		return err
	}
	return fault.Err(b.counts, key)
}
