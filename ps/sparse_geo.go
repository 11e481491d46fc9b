package ps

import (
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/internal/tableformat"
)

func (t *SparseTable) pushGeo(keys []uint64, differences []float32) error {
	dim := t.format.Dim
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.editRows(keys, func(i int, row []float32) {
		for j, difference := range nth(differences, i, dim) {
			row[j] += difference
		}
		for trainer := range t.marked {
			newlyMarked := rowrule.SetMark(row[dim:], trainer, true)
			if newlyMarked {
				t.marked[trainer] = append(t.marked[trainer], keys[i])
			}
		}
	})
}

// PullGeo returns the rows that anyone has pushed to since this trainer last
// called it, Dim values each, in ascending order of key.
//
// A row starts at zero. A push marks it for every trainer, the sender included. Marks are
// saved, and a load with another number of Trainers marks every row.
func (t *SparseTable) PullGeo(trainer int) (keys []uint64, values []float32, err error) {
	if !t.format.Geo {
		return nil, nil, fmt.Errorf("pull geo: the table is in %s mode", t.config.Mode)
	}
	if trainer < 0 || trainer >= t.config.Trainers {
		return nil, nil, fmt.Errorf("pull geo: no trainer %d in a table with trainers set to %d", trainer, t.config.Trainers)
	}
	dim := t.format.Dim
	err = t.change(func() error {
		t.mu.Lock()
		defer t.mu.Unlock()
		keys, values = t.marked[trainer], make([]float32, len(t.marked[trainer])*dim)
		slices.Sort(keys)
		err := t.editRows(keys, func(i int, row []float32) {
			copy(nth(values, i, dim), row)
			rowrule.SetMark(row[dim:], trainer, false)
		})
		if err == nil {
			t.marked[trainer] = nil
		}
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	return keys, values, nil
}

// markedKeys lists the keys marked for each trainer in restored rows.
func (t *SparseTable) markedKeys(rows rowstore.Rows) ([][]uint64, error) {
	marked := make([][]uint64, t.config.Trainers)
	if !t.format.Geo || len(marked) == 0 {
		return marked, nil
	}
	view, err := rows.Freeze()
	if err != nil {
		return nil, err
	}
	defer view.Close()
	err = tableformat.ScanView(view, t.format.RowWidth, func(key uint64, row []float32) error {
		for trainer := range marked {
			if rowrule.HasMark(row[t.format.Dim:], trainer) {
				marked[trainer] = append(marked[trainer], key)
			}
		}
		return nil
	})
	return marked, err
}

// markForAll converts records that were saved for another number of trainers.
// Nobody knows what the new ones have seen, so each gets every row.
func (t *SparseTable) markForAll(records []float32, stride int) []float32 {
	marks := make([]float32, t.format.RowWidth-t.format.Dim)
	for trainer := range t.config.Trainers {
		rowrule.SetMark(marks, trainer, true)
	}
	var converted []float32
	for record := range slices.Chunk(records, stride) {
		converted = append(append(converted, record[:rowstore.KeyWidth+t.format.Dim]...), marks...)
	}
	return converted
}
