package ps

import (
	"cmp"
	"errors"
	"math"

	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// Fetch copies whole rows, RowWidth floats each, creating those that are
// missing. A cache trains them and returns them with WriteBack.
func (t *SparseTable) Fetch(keys []uint64, rows []float32) error {
	width := t.format.RowWidth
	if err := cmp.Or(checkWidth("fetch", keys, rows, width), t.place.checkKeys(keys)); err != nil {
		return err
	}
	return t.change(func() error {
		// Read first, so that the rows that exist do not enter the next delta.
		var missing []uint64
		var positions []int
		err := t.rows.Read(keys, func(i int, row []float32) {
			if row == nil {
				missing, positions = append(missing, keys[i]), append(positions, i)
			}
			copy(nth(rows, i, width), row)
		})
		if err != nil {
			return err
		}
		return t.rows.Upsert(missing, func(i int, row []float32, created bool) {
			if created {
				t.format.init(missing[i], row)
			}
			copy(nth(rows, positions[i], width), row)
		})
	})
}

// Peek is Fetch that creates nothing. The row of an unknown key starts with NaN.
func (t *SparseTable) Peek(keys []uint64, rows []float32) error {
	width := t.format.RowWidth
	if err := cmp.Or(checkWidth("peek", keys, rows, width), t.place.checkKeys(keys)); err != nil {
		return err
	}
	unknown := make([]float32, width)
	unknown[0] = float32(math.NaN())
	return t.use(func() error {
		return t.rows.Read(keys, func(i int, row []float32) {
			if row == nil {
				row = unknown
			}
			copy(nth(rows, i, width), row)
		})
	})
}

// Changes returns a count that tells a cache whether rows that it has read are still current.
// A WriteBack raises it by its number of keys, and any other change to a row by at least one.
// The creation of a row by Fetch is no change. It starts at a random value, and wraps around.
func (t *SparseTable) Changes() uint64 { return t.changes.Load() }

// WriteBack returns whole rows that were trained elsewhere. Where the table
// still holds the fetched row, or none, it stores the trained row exactly.
// Otherwise it adds the difference between the two, so that no one's training is
// lost. It takes effect at once in Sync mode too, and must not be repeated.
func (t *SparseTable) WriteBack(keys []uint64, fetched, trained []float32) error {
	f := &t.format
	if f.geo {
		return errors.New("write back: a geo table takes differences through Push")
	}
	err := cmp.Or(f.checkRows("fetched rows", keys, fetched), f.checkRows("trained rows", keys, trained), t.place.checkKeys(keys))
	if err != nil {
		return err
	}
	scratch := make([]float32, f.RowWidth)
	merge := func(i int, row []float32, created bool) {
		before, after := nth(fetched, i, f.RowWidth), nth(trained, i, f.RowWidth)
		if created || rowstore.SameBits(row, before) {
			copy(row, after)
			return
		}
		copy(scratch, before)
		f.ctr.Merge(keys[i], row, scratch, after)
	}
	return t.change(func() error { return t.upsert(keys, merge) })
}

// SetRows overwrites whole rows, RowWidth floats each, as an import does. In Geo
// mode it ignores their marks.
func (t *SparseTable) SetRows(keys []uint64, rows []float32) error {
	f := &t.format
	if err := cmp.Or(f.checkRows("set rows", keys, rows), t.place.checkKeys(keys)); err != nil {
		return err
	}
	width := f.RowWidth
	if f.geo {
		width = f.Dim
	}
	return t.change(func() error { return t.storeRows(keys, rows, width) })
}

// storeRows overwrites the first floats of each row.
func (t *SparseTable) storeRows(keys []uint64, rows []float32, floats int) error {
	return t.upsert(keys, func(i int, row []float32, _ bool) { copy(row[:floats], nth(rows, i, t.format.RowWidth)) })
}

// Scan calls fn with every whole row as it was when Scan began, in CompareKeys
// order, until fn returns an error. The table may be used meanwhile, also by fn.
// The row is valid only during the call.
func (t *SparseTable) Scan(fn func(key uint64, row []float32) error) error {
	var view rowstore.Frozen
	err := t.betweenCalls(func() (err error) {
		view, err = t.rows.Freeze()
		return err
	})
	if err != nil {
		return err
	}
	defer view.Close()
	return scanView(view, t.format.RowWidth, fn)
}

func scanView(view rowstore.Frozen, width int, fn func(key uint64, row []float32) error) error {
	merge, buffer := newLayerMerger(width), view.Buffer()
	for shard := range rowstore.Shards {
		err := view.Read(shard, buffer, func(records []float32) error {
			if err := merge.add(records); err != nil || !view.IsSorted() {
				return err
			}
			return merge.drain(fn)
		})
		if err != nil {
			return err
		}
		if err := merge.drain(fn); err != nil {
			return err
		}
	}
	return nil
}
