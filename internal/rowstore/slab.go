package rowstore

import "unsafe"

// KeyWidth is the number of floats that a key takes up in a record.
const KeyWidth = 2

// A Record is a key followed by its row. Records have the same bytes in memory
// and in a file.
type Record []float32

// Key returns the record's key.
func (r Record) Key() uint64 { return *r.key() }

// SetKey changes the record's key.
func (r Record) SetKey(key uint64) { *r.key() = key }

// Row returns the record's row.
func (r Record) Row() []float32 { return r[KeyWidth:] }

func (r Record) key() *uint64 { return (*uint64)(unsafe.Pointer((*[KeyWidth]float32)(r))) }

// A slab is an array of records that grows a page at a time, without moving.
type slab struct {
	arena   *arena
	stride  uint32 // floats in a record
	perPage uint32
	len     uint32
	pages   []unsafe.Pointer
}

func newSlab(a *arena, stride int) slab {
	return slab{arena: a, stride: uint32(stride), perPage: uint32(a.pageBytes / (4 * stride))}
}

func (s *slab) at(id uint32) Record {
	return unsafe.Slice(s.address(id), s.stride)
}

func (s *slab) address(id uint32) *float32 {
	return (*float32)(unsafe.Add(s.pages[id/s.perPage], id%s.perPage*s.stride*4))
}

// run returns the records from id up to end or to the end of their page.
func (s *slab) run(id, end uint32) []float32 {
	return unsafe.Slice(s.address(id), min(end-id, s.perPage-id%s.perPage)*s.stride)
}

// push adds a zeroed record.
func (s *slab) push() Record {
	if s.len == uint32(len(s.pages))*s.perPage {
		s.pages = append(s.pages, s.arena.take())
	}
	s.len++
	return s.at(s.len - 1)
}

func (s *slab) pop() {
	s.len--
	clear(s.at(s.len))
	if last := len(s.pages) - 1; s.len == uint32(last)*s.perPage {
		s.arena.giveBack(s.pages[last:])
		s.pages = s.pages[:last]
	}
}
