package rowstore

import (
	"sync"

	"github.com/ckpt/ckpt/internal/rowrule"
)

// A shard holds the records of one range of hashes, with no gaps between them.
// Its methods need its lock.
type shard struct {
	sync.RWMutex
	number  int
	index   index
	records slab
	views   []*shardView

	sinceCut, sinceExport tracker
	// served holds the records whose keys are in the exports so far.
	served bitmap
}

// findSlot returns the slot of key, or the empty slot where it belongs. The index
// must have slots.
func (s *shard) findSlot(key uint64, tag uint32) (uint32, entry) {
	slot, e := s.index.probe(s.index.home(tag), tag)
	for e != 0 && s.records.at(e.id()).Key() != key {
		slot, e = s.index.probe(s.index.next(slot), tag)
	}
	return slot, e
}

// findRecord returns the number of key's record.
func (s *shard) findRecord(key uint64, tag uint32) (id uint32, found bool) {
	if s.records.len == 0 {
		return 0, false
	}
	_, e := s.findSlot(key, tag)
	return e.id(), e != 0
}

// upsert returns key's record for writing, adding one of zeros if there is none.
func (s *shard) upsert(key uint64, tag uint32) (record Record, created bool) {
	if entries := int(s.records.len) + 1; !s.index.holds(entries) {
		s.index.reserve(s.records.arena, entries)
	}
	slot, e := s.findSlot(key, tag)
	if e != 0 {
		return s.edit(e.id()), false
	}
	id := s.records.len
	*s.index.at(slot) = newEntry(tag, id)
	record = s.records.push()
	*record.key() = key
	s.sinceCut.recordChange(id)
	s.sinceExport.recordChange(id)
	return record, true
}

// edit returns a record for writing.
func (s *shard) edit(id uint32) Record {
	record := s.preserve(id)
	s.sinceCut.recordChange(id)
	s.sinceExport.recordChange(id)
	return record
}

// preserve lets every view copy a record that is about to be overwritten.
func (s *shard) preserve(id uint32) Record {
	record := s.records.at(id)
	for _, view := range s.views {
		view.preserve(id, record)
	}
	return record
}

// remove deletes a record and moves the last one into its place.
func (s *shard) remove(id uint32) {
	last := s.records.len - 1
	gone, moved := s.preserve(id), s.preserve(last)
	s.sinceCut.recordRemoval(gone.Key(), id, last)
	s.sinceExport.recordRemoval(gone.Key(), id, last)
	s.served.move(last, id)
	s.index.remove(s.slotOf(gone.Key()))
	if id != last {
		e := s.index.at(s.slotOf(moved.Key()))
		*e = newEntry(e.tag(), id)
		copy(gone, moved)
	}
	s.records.pop()
}

func (s *shard) slotOf(key uint64) uint32 {
	slot, _ := s.findSlot(key, tagOf(key))
	return slot
}

func tagOf(key uint64) uint32 { return uint32(rowrule.Mix(key)) }
