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

func (t *SparseTable) pushGeo(keys []uint64, differences []float32) {
	dim := t.format.Dim
	t.mu.Lock()
	defer t.mu.Unlock()
	t.editRows(keys, func(i int, row []float32) {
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
	t.cut.RLock()
	defer t.cut.RUnlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	keys, t.marked[trainer] = t.marked[trainer], nil
	slices.Sort(keys)
	dim := t.format.Dim
	values = make([]float32, len(keys)*dim)
	t.store.Update(keys, func(i int, row []float32) {
		copy(nth(values, i, dim), row)
		setMark(row[dim:], trainer, false)
	})
	return keys, values, nil
}

// markedKeys lists the keys marked for each trainer in restored rows.
func (t *SparseTable) markedKeys(store *rowstore.Store) [][]uint64 {
	marked := make([][]uint64, t.config.Trainers)
	if !t.format.geo || len(marked) == 0 {
		return marked
	}
	store.Sweep(func(key uint64, row []float32) bool {
		for trainer := range marked {
			if hasMark(row[t.format.Dim:], trainer) {
				marked[trainer] = append(marked[trainer], key)
			}
		}
		return true
	})
	return marked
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
