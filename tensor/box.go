package tensor

import (
	"slices"

	"github.com/ckpt/ckpt/internal/shards"
)

// indexIn returns where an element of the whole lies among the elements of b.
func indexIn(b shards.Box, element []int64) int64 {
	var index int64
	for dim, at := range element {
		index = index*b.Shape[dim] + at - b.Offset[dim]
	}
	return index
}

// eachRun visits the runs of b that are contiguous in both from and to, which
// contain it. Indexes and lengths count elements.
func eachRun(b, from, to shards.Box, visit func(fromIndex, toIndex, length int64)) {
	outer, length := len(b.Shape), int64(1)
	for whole := true; whole && outer > 0; {
		outer--
		length *= b.Shape[outer]
		whole = b.Shape[outer] == from.Shape[outer] && b.Shape[outer] == to.Shape[outer]
	}
	element := slices.Clone(b.Offset)
	for range b.Volume() / length {
		visit(indexIn(from, element), indexIn(to, element), length)
		for dim := outer - 1; dim >= 0; dim-- {
			element[dim]++
			if element[dim] < b.Offset[dim]+b.Shape[dim] {
				break
			}
			element[dim] = b.Offset[dim]
		}
	}
}
