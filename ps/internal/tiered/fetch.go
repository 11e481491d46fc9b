package tiered

import (
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/internal/rowstore"
)

const (
	// batchKeys is how many rows the store's own work brings in at a time.
	batchKeys = 8192
	// An SSD needs many reads at once, and each reader costs as much as a few reads.
	maxReaders, readerKeys = 16, 16
)

func (s *Store) nth(records []float32, i int) rowstore.Record {
	return records[i*s.hotStride():][:s.hotStride()]
}

// touch visits the rows that are hot, and returns the other keys in the order of the disk.
func (s *Store) touch(keys []uint64, visit func(i int, row []float32)) (missed []placed) {
	isHot := make([]bool, len(keys))
	s.hot.Update(keys, func(i int, row []float32) {
		st := stateOf(row)
		st.usage, isHot[i] = min(st.usage+1, maxUsage), true
		visit(i, row)
	})
	for i, key := range keys {
		if !isHot[i] {
			missed = append(missed, placed{s.position(key), i})
		}
	}
	sortByPosition(missed)
	return missed
}

// fetch returns a record for each of the missed keys, which says so if it has no row.
func (s *Store) fetch(keys []uint64, missed []placed) ([]float32, error) {
	records, positions := make([]float32, len(missed)*s.hotStride()), make([]uint64, len(missed))
	for j, m := range missed {
		positions[j] = m.position
		s.nth(records, j).SetKey(keys[m.i])
		stateOf(s.nth(records, j)).flags = isAbsent
	}
	// Readers take a few keys at a time, so that a slow read holds up no long share.
	var taken atomic.Int64
	take := func() int { return int(taken.Add(readerKeys)) - readerKeys }
	var readers errgroup.Group
	for range min(maxReaders, (len(missed)+readerKeys-1)/readerKeys) {
		readers.Go(func() (err error) {
			for first := take(); first < len(missed) && err == nil; first = take() {
				err = s.cold.Get(positions[first:min(first+readerKeys, len(missed))], func(j int, value []byte) error {
					record := s.nth(records, first+j)
					stateOf(record).flags = 0
					return s.decode(record, value)
				})
			}
			return err
		})
	}
	return records, readers.Wait()
}

// insert makes records hot, except those that another call has brought in meanwhile.
func (s *Store) insert(records []float32, usage uint8) {
	keys := make([]uint64, len(records)/s.hotStride())
	for j := range keys {
		keys[j] = s.nth(records, j).Key()
	}
	var added int64
	s.hot.Upsert(keys, func(j int, row []float32, created bool) {
		if created {
			copy(row, s.nth(records, j).Row())
			stateOf(row).usage = usage
			added++
		}
	})
	s.hotRows.Add(added)
}
