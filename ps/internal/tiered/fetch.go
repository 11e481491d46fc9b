package tiered

import (
	"cmp"
	"math/bits"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/internal/rowstore"
)

const (
	// batchKeys is how many rows the store's own work brings in at a time.
	batchKeys = 8192
	// An SSD needs many reads at once, and each reader costs as much as a few reads.
	maxReaders, minReaderKeys = 16, 32
)

// A placed is item i of some list, with its position on disk.
type placed struct {
	position uint64
	i        int
}

// sortByPosition first deals the items into about as many buckets. Positions are hashes, so few share one.
func sortByPosition(items []placed) {
	byPosition := func(a, b placed) int { return cmp.Compare(a.position, b.position) }
	if len(items) < 2 {
		return
	}
	least, most := items[0].position, items[0].position
	for _, item := range items {
		least, most = min(least, item.position), max(most, item.position)
	}
	shift := max(0, bits.Len64(most-least)-bits.Len(uint(len(items))))
	ends := make([]int32, (most-least)>>shift+2)
	for _, item := range items {
		ends[(item.position-least)>>shift+1]++
	}
	for bucket := 1; bucket < len(ends); bucket++ {
		ends[bucket] += ends[bucket-1]
	}
	for _, item := range slices.Clone(items) {
		end := &ends[(item.position-least)>>shift]
		items[*end] = item
		*end++
	}
	start := int32(0)
	for _, end := range ends[:len(ends)-1] {
		if end-start > 1 {
			slices.SortFunc(items[start:end], byPosition)
		}
		start = end
	}
}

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
	var readers errgroup.Group
	each := max(minReaderKeys, len(missed)/maxReaders+1)
	for first := 0; first < len(missed); first += each {
		readers.Go(func() error {
			return s.cold.Get(positions[first:min(first+each, len(missed))], func(j int, value []byte) error {
				record := s.nth(records, first+j)
				stateOf(record).flags = 0
				return s.decode(record, value)
			})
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
