package ps

import (
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// A geo row ends with one bit for each trainer that has yet to pull it, so
// snapshots keep the marks. They are packed into whole numbers that a float32
// holds exactly.
const marksPerFloat = 24

// setMark sets or clears a trainer's mark, and reports whether that changed it.
func setMark(marks []float32, trainer int, on bool) bool {
	if hasMark(marks, trainer) == on {
		return false
	}
	word := &marks[trainer/marksPerFloat]
	*word = float32(uint32(*word) ^ 1<<(trainer%marksPerFloat))
	return true
}

func hasMark(marks []float32, trainer int) bool {
	return uint32(marks[trainer/marksPerFloat])&(1<<(trainer%marksPerFloat)) != 0
}

func (t *SparseTable) pushGeo(keys []uint64, differences []float32) error {
	dim := t.format.Dim
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.editRows(keys, func(i int, row []float32) {
		for j, difference := range nth(differences, i, dim) {
			row[j] += difference
		}
		for trainer := range t.marked {
			newlyMarked := setMark(row[dim:], trainer, true)
			if newlyMarked {
				t.marked[trainer] = append(t.marked[trainer], keys[i])
			}
		}
	})
}

// PullGeo returns the rows that anyone has pushed to since this trainer last
// called it, Dim values each, in ascending order of key.
func (t *SparseTable) PullGeo(trainer int) (keys []uint64, values []float32, err error) {
	if !t.format.geo {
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
			setMark(row[dim:], trainer, false)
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
	if !t.format.geo || len(marked) == 0 {
		return marked, nil
	}
	view, err := rows.Freeze()
	if err != nil {
		return nil, err
	}
	defer view.Close()
	err = scanView(view, t.format.RowWidth, func(key uint64, row []float32) error {
		for trainer := range marked {
			if hasMark(row[t.format.Dim:], trainer) {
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
		setMark(marks, trainer, true)
	}
	var converted []float32
	for record := range slices.Chunk(records, stride) {
		converted = append(append(converted, record[:rowstore.KeyWidth+t.format.Dim]...), marks...)
	}
	return converted
}
