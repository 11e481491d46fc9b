package mem

import (
	"cmp"
	"slices"
	"sort"
	"unsafe"
)

// A Set is regions of memory, by address.
type Set struct{ regions [][]byte }

// NewSet returns the Set of some slices' memory.
func NewSet(regions [][]byte) Set {
	return Set{slices.SortedFunc(slices.Values(regions), func(a, b []byte) int {
		return cmp.Or(cmp.Compare(address(a), address(b)), cmp.Compare(len(a), len(b)))
	})}
}

// Holds reports whether all of b lies within one region. Among regions that overlap, it may miss that one.
func (s Set) Holds(b []byte) bool {
	after := sort.Search(len(s.regions), func(i int) bool { return address(s.regions[i]) > address(b) })
	if after == 0 {
		return false
	}
	region := s.regions[after-1]
	return address(b)+uintptr(len(b)) <= address(region)+uintptr(len(region))
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }
