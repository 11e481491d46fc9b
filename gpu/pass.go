package gpu

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
)

// chunkBytes is how much of a shard's rows moves to or from the table at a time. So little
// stays in the processor's cache on its way.
const chunkBytes = 1 << 20

// A pass is an open working set.
type pass struct {
	rows   engine.Pass
	width  int // floats in a row
	shards []*shard
	// ending means that a write-back failed, perhaps after it took effect.
	ending bool
	// savedBy is the Saver that captured this pass last.
	savedBy string
}

// A shard is the host's record of the rows that one device has yet to return.
// Snapshots share its arrays, which are never changed once the pass is open.
type shard struct {
	number  int
	first   int // the back end's row for keys[0]
	keys    []uint64
	fetched []float32 // the rows as the table gave them
}

// BeginPass opens the oldest queued pass, fetching its rows from the table. It
// is an error if a pass is open or none is queued.
//
// A pass that fails with [ErrTooLarge] leaves the queue. After any other error
// it is still the oldest, and BeginPass may be called again.
func (c *Cache) BeginPass(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.beginPass(ctx)
	if err == nil || errors.Is(err, ErrTooLarge) {
		c.next = nil
	}
	c.startPrefetch()
	return wrapError("begin pass", err)
}

func (c *Cache) beginPass(ctx context.Context) error {
	if err := c.checkBetweenPasses(); err != nil {
		return err
	}
	if c.group != nil {
		return c.beginPassInGroup(ctx)
	}
	keys, err := c.awaitQueuedKeys(ctx)
	if err != nil {
		return err
	}
	if rows := c.takePrefetchedRows(ctx); rows != nil {
		c.pass, err = c.newPass(ctx, keys, rows, c.createUnknown)
		return err
	}
	c.pass, err = c.newPass(ctx, keys, nil, c.fetch)
	return err
}

// fetch is the rowSource of a pass that was not read ahead.
func (c *Cache) fetch(ctx context.Context, s *shard, start, end int, fetched []float32) ([]float32, error) {
	return fetched, c.table.Fetch(ctx, s.keys[start:end], fetched)
}

// A rowSource fills in the fetched rows of s.keys[start:end], and returns their
// current values.
type rowSource func(ctx context.Context, s *shard, start, end int, fetched []float32) ([]float32, error)

// newPass asks for the back end's memory before it reads a row, so that a pass
// that is too large fails at once. prefetched may be nil.
func (c *Cache) newPass(ctx context.Context, keys [][]uint64, prefetched [][]float32, source rowSource) (*pass, error) {
	p := &pass{width: c.config.Rule.RowWidth()}
	for number := range keys {
		if len(keys[number]) > engine.MaxShardRows {
			return nil, fmt.Errorf("%w: %d keys on one device are more than the limit of %d", ErrTooLarge, len(keys[number]), engine.MaxShardRows)
		}
		p.shards = append(p.shards, &shard{number: number, keys: keys[number]})
	}
	var err error
	p.rows, err = c.engine.NewPass(keys)
	if err != nil {
		return nil, err
	}
	err = p.eachShard(func(s *shard) error {
		if prefetched != nil {
			s.fetched = prefetched[s.number]
		} else {
			s.fetched = make([]float32, len(s.keys)*p.width)
		}
		return p.eachChunk(ctx, s, func(start, end int) error {
			current, err := source(ctx, s, start, end, s.fetched[start*p.width:end*p.width])
			if err != nil {
				return err
			}
			return p.rows.Write(s.number, start, current)
		})
	})
	if err != nil {
		return nil, errors.Join(err, p.rows.Free())
	}
	return p, nil
}

// eachChange reads a shard from the back end in chunks. For the chunk that ends
// before s.keys[end], it gives visit the indexes and values of the rows that
// differ from what was fetched. Both slices are reused.
func (p *pass) eachChange(ctx context.Context, s *shard, visit func(end int, changed []int, trained []float32) error) error {
	buffer := make([]float32, min(p.chunkRows(), len(s.keys))*p.width)
	var changed []int
	return p.eachChunk(ctx, s, func(start, end int) error {
		if err := p.rows.Read(s.number, s.first+start, buffer[:(end-start)*p.width]); err != nil {
			return err
		}
		changed = changed[:0]
		for i := start; i < end; i++ {
			if row := p.row(buffer, i-start); !sameBits(row, p.row(s.fetched, i)) {
				copy(p.row(buffer, len(changed)), row)
				changed = append(changed, i)
			}
		}
		return visit(end, changed, buffer[:len(changed)*p.width])
	})
}

// eachShard works on all shards at once. A failure does not cancel the others,
// since a cancelled write-back has an unknown outcome.
func (p *pass) eachShard(work func(*shard) error) error {
	var group errgroup.Group
	for _, s := range p.shards {
		group.Go(func() error { return work(s) })
	}
	return group.Wait()
}

func (p *pass) eachChunk(ctx context.Context, s *shard, work func(start, end int) error) error {
	for start := 0; start < len(s.keys); start += p.chunkRows() {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err := work(start, min(start+p.chunkRows(), len(s.keys))); err != nil {
			return err
		}
	}
	return nil
}

func (p *pass) chunkRows() int { return max(1, chunkBytes/(4*p.width)) }

func (p *pass) row(rows []float32, i int) []float32 { return rows[i*p.width:][:p.width] }

func sameBits(a, b []float32) bool { return bytes.Equal(mem.Bytes(a), mem.Bytes(b)) }
