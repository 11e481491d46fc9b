package gpu

import (
	"context"
	"sync/atomic"
)

// EndPass writes the changed rows back to the table and closes the pass. Where
// another cache has changed a row meanwhile, the table adds the two changes.
//
// After an error the pass stays open, with every unwritten row, and only
// EndPass and checkpoints are allowed on it until EndPass succeeds. In a
// group it succeeds on all workers, once all have written back, or on none.
func (c *Cache) EndPass(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.checkInPass(); err != nil {
		return wrapError("end pass", err)
	}
	// No row reaches the table unless every worker has got this far.
	if err := c.agreeOnEnd(ctx, nil); err != nil {
		return wrapError("end pass", err)
	}
	var written atomic.Uint64
	err := c.pass.eachShard(func(s *shard) error { return c.writeBackShard(ctx, s, &written) })
	if err := c.agreeOnEnd(ctx, err); err != nil {
		c.pass.ending, c.watch.isKnown = true, false
		c.dropPrefetch()
		return wrapError("end pass", err)
	}
	c.watch.expected += written.Load()
	return wrapError("free ended pass", c.replacePass(nil))
}

// writeBackShard returns a shard's changed rows. The shard then forgets those that
// the table has acknowledged, so that they are never added twice.
func (c *Cache) writeBackShard(ctx context.Context, s *shard, written *atomic.Uint64) error {
	p, done := c.pass, 0
	defer func() { s.first, s.keys, s.fetched = s.first+done, s.keys[done:], s.fetched[done*p.width:] }()

	var keys []uint64
	var fetched []float32
	return p.eachChange(ctx, s, func(end int, changed []int, trained []float32) error {
		keys, fetched = keys[:0], fetched[:0]
		for _, i := range changed {
			keys, fetched = append(keys, s.keys[i]), append(fetched, p.row(s.fetched, i)...)
		}
		if len(keys) > 0 {
			if err := c.writeBackRows(ctx, keys, fetched, trained); err != nil {
				return err
			}
		}
		written.Add(uint64(len(keys)))
		if c.prefetch != nil {
			c.prefetch.carry(p, s, done, end, changed, trained)
		}
		done = end
		return nil
	})
}

// writeBackRows writes rows back. When an earlier attempt may have arrived without its
// reply, a row that already holds its trained value is sent as no change.
func (c *Cache) writeBackRows(ctx context.Context, keys []uint64, fetched, trained []float32) error {
	if p := c.pass; p.ending {
		stored := make([]float32, len(trained))
		if err := c.table.Fetch(ctx, keys, stored); err != nil {
			return err
		}
		for i := range keys {
			if sameBits(p.row(stored, i), p.row(trained, i)) {
				copy(p.row(fetched, i), p.row(trained, i))
			}
		}
	}
	return c.table.WriteBack(ctx, keys, fetched, trained)
}
