package tiered

import (
	"cmp"
	"math/bits"
	"slices"
	"sync"
)

// A placed is item i of some list, with its position on disk.
type placed struct {
	position uint64
	i        int
}

// A sortScratch is kept for reuse, since garbage adds to a table's peak memory.
type sortScratch struct {
	items []placed
	ends  []int32
}

var sortScratches = sync.Pool{New: func() any { return new(sortScratch) }}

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
	scratch := sortScratches.Get().(*sortScratch)
	defer sortScratches.Put(scratch)
	scratch.items = append(scratch.items[:0], items...)
	scratch.ends = append(scratch.ends[:0], make([]int32, (most-least)>>shift+2)...)
	ends := scratch.ends
	for _, item := range items {
		ends[(item.position-least)>>shift+1]++
	}
	for bucket := 1; bucket < len(ends); bucket++ {
		ends[bucket] += ends[bucket-1]
	}
	for _, item := range scratch.items {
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
