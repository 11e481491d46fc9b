package gpu

import (
	"cmp"
	"context"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

// EndPass writes the changed rows back to the table and closes the pass. Where
// another cache has changed a row meanwhile, the table adds the two changes.
//
// After an error the pass stays open, with every unwritten row, and only
// EndPass and checkpoints are allowed on it until EndPass succeeds. In a
// group it succeeds on all workers, once all have written back, or on none.
//
// A repeat skips the rows that were acknowledged, and those that hold their trained values. So
// an update counts twice only if its reply was lost and another cache then changed the row.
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

// changedRows are those among one chunk of a shard, which ends before its key number end.
type changedRows struct {
	end              int
	keys             []uint64
	fetched, trained []float32
}

// writeBackShard returns a shard's changed rows, gathering each chunk while the one before
// travels. The shard then forgets those that the table has acknowledged, so that they are never
// added twice.
func (c *Cache) writeBackShard(ctx context.Context, s *shard, written *atomic.Uint64) error {
	p, gathered, done := c.pass, 0, 0
	var sending errgroup.Group
	next, last := new(changedRows), new(changedRows)
	err := p.eachChange(ctx, s, func(end int, changed []int, trained []float32) error {
		chunk := next
		*chunk = changedRows{end, chunk.keys[:0], chunk.fetched[:0], append(chunk.trained[:0], trained...)}
		for _, i := range changed {
			chunk.keys, chunk.fetched = append(chunk.keys, s.keys[i]), append(chunk.fetched, p.row(s.fetched, i)...)
		}
		if c.prefetch != nil { // it is dropped if the write-back fails
			c.prefetch.carry(p, s, gathered, end, changed, trained)
		}
		if err := sending.Wait(); err != nil {
			return err
		}
		gathered, next, last = end, last, chunk
		sending.Go(func() error {
			if len(chunk.keys) > 0 {
				if err := c.writeBackRows(ctx, chunk.keys, chunk.fetched, chunk.trained); err != nil {
					return err
				}
			}
			written.Add(uint64(len(chunk.keys)))
			done = chunk.end
			return nil
		})
		return nil
	})
	err = cmp.Or(sending.Wait(), err)
	s.first, s.keys, s.fetched = s.first+done, s.keys[done:], s.fetched[done*p.width:]
	return err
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
