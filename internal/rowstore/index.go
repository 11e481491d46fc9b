package rowstore

import (
	"math/bits"
	"unsafe"
)

// An entry holds the low half of a key's hash above its record number plus one.
// Zero is an empty slot, so every key can be stored.
type entry uint64

func newEntry(tag, id uint32) entry { return entry(tag)<<32 | entry(id+1) }
func (e entry) tag() uint32         { return uint32(e >> 32) }
func (e entry) id() uint32          { return uint32(e) - 1 }

// An index finds records by linear probing. An entry's tag decides its slot, so
// growing and deleting never read a record.
type index struct {
	pages []unsafe.Pointer
	shift uint32 // log2 of the slots in a page
	slots uint32
}

// holds reports whether the index stays at most four fifths full with this
// many entries.
func (x *index) holds(entries int) bool { return 5*entries <= 4*int(x.slots) }

func (x *index) at(slot uint32) *entry {
	shift := x.shift & 31
	return (*entry)(unsafe.Add(x.pages[slot>>shift], slot&(1<<shift-1)*8))
}

func (x *index) home(tag uint32) uint32 { return uint32(uint64(tag) * uint64(x.slots) >> 32) }

func (x *index) next(slot uint32) uint32 {
	slot++
	if slot == x.slots {
		return 0
	}
	return slot
}

// probe returns the first slot from this one on that is empty or has the tag.
func (x *index) probe(slot, tag uint32) (uint32, entry) {
	for {
		if e := *x.at(slot); e == 0 || e.tag() == tag {
			return slot, e
		}
		slot = x.next(slot)
	}
}

// reserve makes room for this many entries. Growing by half keeps the cost of
// a row between 10 and 15 bytes.
func (x *index) reserve(a *arena, entries int) {
	if x.holds(entries) {
		return
	}
	old, perPage := *x, a.pageBytes/8
	pages := max(len(old.pages)*3/2, entries*5/4/perPage+1)
	*x = index{shift: uint32(bits.TrailingZeros(uint(perPage))), slots: uint32(pages * perPage)}
	for range pages {
		x.pages = append(x.pages, a.take())
	}
	for slot := range old.slots {
		if e := *old.at(slot); e != 0 {
			to := x.home(e.tag())
			for *x.at(to) != 0 {
				to = x.next(to)
			}
			*x.at(to) = e
		}
	}
	a.giveBack(old.pages)
}

// remove empties a slot, and moves back the entries that probed past it.
func (x *index) remove(hole uint32) {
	distance := func(from, to uint32) uint32 {
		if to < from {
			return to - from + x.slots
		}
		return to - from
	}
	for slot := x.next(hole); *x.at(slot) != 0; slot = x.next(slot) {
		if e := *x.at(slot); distance(x.home(e.tag()), slot) >= distance(hole, slot) {
			*x.at(hole), hole = e, slot
		}
	}
	*x.at(hole) = 0
}
