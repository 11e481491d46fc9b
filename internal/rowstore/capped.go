package rowstore

import (
	"fmt"
	"math"
	"sync"
	"sync/atomic"
)

// MaxRows returns how many rows of this width fit a budget, with their keys and their
// index. A budget of 0 is none.
func MaxRows(width int, budget int64) int64 {
	const indexBytes = 16
	if budget == 0 {
		return math.MaxInt64
	}
	return budget / int64(4*(KeyWidth+width)+indexBytes)
}

// Capped is a Store as Rows, which refuses new keys beyond a limit.
type Capped struct {
	store   *Store
	maxRows int64

	// counting is held for reading by calls that surely fit, and for writing by those that
	// need an exact count.
	counting sync.RWMutex
	// claimed is the rows, and all keys that are reserved or being upserted.
	claimed  atomic.Int64
	reserved [][]uint64
}

// Cap takes over a store. The limit comes from MaxRows.
func Cap(store *Store, maxRows int64) *Capped {
	c := &Capped{store: store, maxRows: maxRows}
	rows, _ := store.Size()
	c.claimed.Store(rows)
	return c
}

func (c *Capped) hasLimit() bool { return c.maxRows < math.MaxInt64 }

// Upsert implements Rows.
func (c *Capped) Upsert(keys []uint64, fn func(i int, row []float32, created bool)) error {
	if !c.hasLimit() {
		c.store.Upsert(keys, fn)
		return nil
	}
	unlock, err := c.claim(keys)
	if err != nil {
		return err
	}
	defer unlock()
	unused := int64(len(keys))
	c.store.Upsert(keys, func(i int, row []float32, created bool) {
		if created {
			unused--
		}
		fn(i, row, created)
	})
	c.claimed.Add(-unused)
	return nil
}

// claim counts every key as a new row, if those that are new fit.
func (c *Capped) claim(keys []uint64) (unlock func(), _ error) {
	c.counting.RLock()
	claimed := c.claimed.Add(int64(len(keys)))
	if claimed <= c.maxRows || len(c.missing(keys)) == 0 {
		return c.counting.RUnlock, nil
	}
	c.claimed.Add(-int64(len(keys)))
	c.counting.RUnlock()

	c.counting.Lock()
	rows, _ := c.store.Size()
	promised, wanted := len(c.missing(c.reserved...)), len(c.missing(append(c.reserved, keys)...))
	if wanted > promised && rows+int64(wanted) > c.maxRows {
		c.counting.Unlock()
		return nil, fmt.Errorf("%w: its memory budget holds %d rows, it has %d, and the call adds %d", ErrFull, c.maxRows, rows+int64(promised), wanted-promised)
	}
	c.claimed.Add(int64(len(keys)))
	return c.counting.Unlock, nil
}

func (c *Capped) missing(batches ...[]uint64) map[uint64]bool {
	missing := map[uint64]bool{}
	for _, keys := range batches {
		c.store.Read(keys, func(i int, row []float32) {
			if row == nil {
				missing[keys[i]] = true
			}
		})
	}
	return missing
}

// Reserve implements Rows.
func (c *Capped) Reserve(keys []uint64) error {
	if !c.hasLimit() {
		return nil
	}
	unlock, err := c.claim(keys)
	if err != nil {
		return err
	}
	defer unlock()
	c.reserved = append(c.reserved, keys)
	return nil
}

// EndReservations implements Rows.
func (c *Capped) EndReservations() {
	c.counting.RLock()
	defer c.counting.RUnlock()
	for _, keys := range c.reserved {
		c.claimed.Add(-int64(len(keys)))
	}
	c.reserved = nil
}

// Sweep implements Rows.
func (c *Capped) Sweep(fn func(row []float32) (keep bool)) (deleted int64, _ error) {
	if c.hasLimit() {
		c.counting.Lock()
		defer c.counting.Unlock()
	}
	c.store.Sweep(func(_ uint64, row []float32) bool {
		keep := fn(row)
		if !keep {
			deleted++
		}
		return keep
	})
	c.claimed.Add(-deleted)
	return deleted, nil
}

// Read implements Rows.
func (c *Capped) Read(keys []uint64, fn func(i int, row []float32)) error {
	c.store.Read(keys, fn)
	return nil
}

// Cut implements Rows.
func (c *Capped) Cut(delta bool) (Frozen, bool, error) {
	view, isDelta := c.store.Cut(delta)
	return view, isDelta, nil
}

// Freeze implements Rows.
func (c *Capped) Freeze() (Frozen, error) { return c.store.Freeze(), nil }

// Export implements Rows.
func (c *Capped) Export() (Exported, error) { return c.store.Export(), nil }

// Prefetch implements Rows.
func (*Capped) Prefetch([]uint64) error { return nil }

// Size implements Rows.
func (c *Capped) Size() (rows, bytes int64) { return c.store.Size() }

// Release implements Rows.
func (c *Capped) Release() { c.store.Release() }
