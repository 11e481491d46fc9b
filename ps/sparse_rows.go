package ps

import (
	"cmp"
	"errors"

	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// Fetch copies whole rows, RowWidth floats each, creating those that are
// missing. A cache trains them and returns them with WriteBack.
func (t *SparseTable) Fetch(keys []uint64, rows []float32) error {
	width := t.format.RowWidth
	if err := cmp.Or(checkWidth("fetch", keys, rows, width), t.place.checkKeys(keys)); err != nil {
		return err
	}
	t.cut.RLock()
	defer t.cut.RUnlock()
	// Read first, so that the rows that exist do not enter the next delta.
	var missing []uint64
	var positions []int
	t.store.Read(keys, func(i int, row []float32) {
		if row == nil {
			missing, positions = append(missing, keys[i]), append(positions, i)
		}
		copy(nth(rows, i, width), row)
	})
	t.editRows(missing, func(i int, row []float32) { copy(nth(rows, positions[i], width), row) })
	return nil
}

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
	t.cut.RLock()
	defer t.cut.RUnlock()
	scratch := make([]float32, f.RowWidth)
	t.store.Upsert(keys, func(i int, row []float32, created bool) {
		before, after := nth(fetched, i, f.RowWidth), nth(trained, i, f.RowWidth)
		if created || rowstore.SameBits(row, before) {
			copy(row, after)
			return
		}
		copy(scratch, before)
		f.ctr.Merge(keys[i], row, scratch, after)
	})
	return nil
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
	t.cut.RLock()
	defer t.cut.RUnlock()
	t.store.Upsert(keys, func(i int, row []float32, _ bool) { copy(row[:width], nth(rows, i, f.RowWidth)) })
	return nil
}

// Scan calls fn with every whole row as it was when Scan began, in CompareKeys
// order, until fn returns an error. The table may be used meanwhile, also by fn.
// The row is valid only during the call.
func (t *SparseTable) Scan(fn func(key uint64, row []float32) error) error {
	t.cut.Lock()
	view := t.store.Freeze()
	t.cut.Unlock()
	defer view.Close()

	merge, buffer := newLayerMerger(t.format.RowWidth), view.Buffer()
	for shard := range rowstore.Shards {
		if err := view.Read(shard, buffer, merge.add); err != nil {
			return err
		}
		if err := merge.drain(fn); err != nil {
			return err
		}
	}
	return nil
}
