package ps

import (
	"cmp"
	"errors"
	"math"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/internal/tableformat"
)

// Fetch copies whole rows, RowWidth floats each, creating those that are
// missing. A cache trains them and returns them with WriteBack.
//
// It ignores AdmitAfter, as Set does, so the embedding cache refuses such a table.
func (t *SparseTable) Fetch(keys []uint64, rows []float32) error {
	width := t.format.RowWidth
	if err := cmp.Or(rowrule.CheckWidth("fetch", keys, rows, width), t.place.checkKeys(keys)); err != nil {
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
				t.format.Init(missing[i], row)
			}
			copy(nth(rows, positions[i], width), row)
		})
	})
}

// Peek is Fetch that creates nothing. The row of an unknown key starts with NaN.
func (t *SparseTable) Peek(keys []uint64, rows []float32) error {
	width := t.format.RowWidth
	if err := cmp.Or(rowrule.CheckWidth("peek", keys, rows, width), t.place.checkKeys(keys)); err != nil {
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
//
// After adding, it clamps the weights again. Adam's powers multiply, and an embedding that
// both sides created counts its starting values once.
func (t *SparseTable) WriteBack(keys []uint64, fetched, trained []float32) error {
	f := t.format
	if f.Geo {
		return errors.New("write back: a geo table takes differences through Push")
	}
	err := cmp.Or(f.CheckRows("fetched rows", keys, fetched), f.CheckRows("trained rows", keys, trained), t.place.checkKeys(keys))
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
		f.CTR.Merge(keys[i], row, scratch, after)
	}
	return t.change(func() error { return t.upsert(keys, merge) })
}

// storeRows overwrites the first floats of each row.
func (t *SparseTable) storeRows(keys []uint64, rows []float32, floats int) error {
	return t.upsert(keys, func(i int, row []float32, _ bool) { copy(row[:floats], nth(rows, i, t.format.RowWidth)) })
}

// Scan calls fn with every whole row as it was when Scan began, in the order of the keys'
// hashes, until fn returns an error. The table may be used meanwhile, also by fn.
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
	return tableformat.ScanView(view, t.format.RowWidth, fn)
}
