package gpu

import (
	"context"
	"math"
	"math/bits"
	"slices"

	"golang.org/x/sync/errgroup"
)

// A tableWatch finds out whether anyone but this cache changes the table. Rows that were
// read ahead are used only if no one has, so reading ahead never changes a result.
type tableWatch struct {
	table Table // nil without Options.Prefetch
	// expected is the table's count of changes if they are all this cache's.
	expected uint64
	isKnown  bool
	// isShared means that others changed the table during the last pass.
	isShared bool
}

// restart reports whether the table has had only this cache's changes since the last call.
func (w *tableWatch) restart(ctx context.Context) (isUndisturbed bool) {
	if w.table == nil {
		return false
	}
	changes, err := w.table.Changes(ctx)
	isUndisturbed = err == nil && w.isKnown && changes == w.expected
	w.isShared, w.expected, w.isKnown = w.isKnown && !isUndisturbed, changes, err == nil
	return isUndisturbed
}

// nextRows are the rows of the next pass, gathered while the open one trains. Those that
// both share are filled in by EndPass.
type nextRows struct {
	of     *queuedPass
	cancel context.CancelFunc
	work   errgroup.Group
	// planned is closed once rows and carriedTo are set, or stay nil for good.
	planned chan struct{}
	rows    [][]float32 // by shard
	// carriedTo has, for each key of the open pass, its place in the next one plus one, or 0.
	carriedTo [][]int32
}

// startPrefetch begins to read ahead, if a pass is open and another is queued.
func (c *Cache) startPrefetch() {
	next := c.oldestQueued()
	if c.prefetch != nil || next == nil || c.pass == nil || c.pass.ending || c.watch.table == nil || !c.watch.isKnown && c.group == nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	p := &nextRows{of: next, cancel: cancel, planned: make(chan struct{})}
	var open [][]uint64
	for _, s := range c.pass.shards {
		open = append(open, s.keys)
	}
	watch, width := c.watch, c.pass.width
	p.work.Go(func() error {
		<-next.ready
		// A far larger pass may not fit, which only BeginPass can tell.
		if watch.isShared || c.group != nil || countKeys(next.shards) > 2*countKeys(open) {
			close(p.planned)
			return watch.table.Prefetch(ctx, c.ownKeys(next))
		}
		return p.readAhead(ctx, watch.table, open, width)
	})
	c.prefetch = p
}

// ownKeys returns the keys of a queued pass that this cache will fetch, as far as it knows them.
func (c *Cache) ownKeys(queued *queuedPass) []uint64 {
	if c.group != nil {
		return queued.shards[c.worker]
	}
	return slices.Concat(queued.shards...)
}

func countKeys(shards [][]uint64) (count int) {
	for _, keys := range shards {
		count += len(keys)
	}
	return count
}

func (p *nextRows) readAhead(ctx context.Context, table Table, open [][]uint64, width int) error {
	var unshared [][]int32
	for shard, keys := range p.of.shards {
		carriedTo, others := matchKeys(open[shard], keys)
		p.rows, p.carriedTo, unshared = append(p.rows, make([]float32, len(keys)*width)), append(p.carriedTo, carriedTo), append(unshared, others)
	}
	close(p.planned)
	for shard, keys := range p.of.shards {
		if err := readSome(ctx, table.Peek, keys, unshared[shard], p.rows[shard], width); err != nil {
			return err
		}
	}
	return nil
}

// matchKeys returns a carriedTo for open, and the places in next of the keys that open lacks.
func matchKeys(open, next []uint64) (carriedTo, unshared []int32) {
	set := make(keySet, 2<<bits.Len(uint(len(open))))
	places := make([]int32, len(set))
	set.eachSlot(open, func(i, slot int) { set[slot], places[slot] = open[i], int32(i) })
	carriedTo = make([]int32, len(open))
	set.eachSlot(next, func(i, slot int) {
		if set[slot] == 0 {
			unshared = append(unshared, int32(i))
		} else {
			carriedTo[places[slot]] = int32(i + 1)
		}
	})
	return carriedTo, unshared
}

// readSome fills the rows at the given places among keys.
func readSome(ctx context.Context, read func(context.Context, []uint64, []float32) error, keys []uint64, places []int32, rows []float32, width int) error {
	chunkRows := min(len(places), chunkBytes/(4*width)) + 1
	some, buffer := make([]uint64, 0, chunkRows), make([]float32, chunkRows*width)
	for chunk := range slices.Chunk(places, chunkRows) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		some = some[:0]
		for _, i := range chunk {
			some = append(some, keys[i])
		}
		if err := read(ctx, some, buffer[:len(some)*width]); err != nil {
			return err
		}
		for j, i := range chunk {
			copy(rows[int(i)*width:][:width], buffer[j*width:])
		}
	}
	return nil
}

// carry takes the rows s.keys[start:end] of the ending pass, as eachChange gives them.
func (p *nextRows) carry(ending *pass, s *shard, start, end int, changed []int, trained []float32) {
	<-p.planned
	if p.rows == nil {
		return
	}
	for i, next := start, 0; i < end; i++ {
		row := ending.row(s.fetched, i)
		if next < len(changed) && changed[next] == i {
			row = ending.row(trained, next)
			next++
		}
		if to := p.carriedTo[s.number][i]; to != 0 {
			copy(ending.row(p.rows[s.number], int(to-1)), row)
		}
	}
}

// takePrefetchedRows returns the rows of the pass that is about to begin, or nil if they
// have to be fetched. A failure to read ahead is not the pass's.
func (c *Cache) takePrefetchedRows(ctx context.Context) [][]float32 {
	defer c.dropPrefetch()
	isUndisturbed := c.watch.restart(ctx)
	p := c.prefetch
	if !isUndisturbed || p == nil || p.of != c.next {
		return nil
	}
	defer context.AfterFunc(ctx, p.cancel)()
	if p.work.Wait() != nil {
		return nil
	}
	return p.rows
}

func (c *Cache) dropPrefetch() {
	if c.prefetch != nil {
		c.prefetch.cancel()
		c.prefetch = nil
	}
}

// createUnknown is the rowSource of a pass that was read ahead. Only now are rows created,
// so that a checkpoint of the previous pass did not hold them.
func (c *Cache) createUnknown(ctx context.Context, s *shard, start, end int, rows []float32) ([]float32, error) {
	width := len(rows) / (end - start)
	var unknown []int32
	for i := range end - start {
		if math.IsNaN(float64(rows[i*width])) {
			unknown = append(unknown, int32(i))
		}
	}
	return rows, readSome(ctx, c.table.Fetch, s.keys[start:end], unknown, rows, width)
}
