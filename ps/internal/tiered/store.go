// Package tiered keeps a table's hot rows in memory and the rest on disk.
//
// A call first brings all its rows into memory, which can fail, and then works on them,
// which cannot. Changed rows go to disk in sorted runs, when they are evicted and before a
// view is made. A view therefore reads only the disk.
package tiered

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ckpt/ckpt/internal/rowstore"
)

// A Store implements rowstore.Rows. Its memory exceeds its budget only by the rows of the
// calls in progress, and those that are reserved.
type Store struct {
	layout
	open     Opener
	budget   int64
	capacity int64 // in hot rows

	hot     *rowstore.Store
	hotRows atomic.Int64
	evictAt atomic.Int64
	rows    [rowstore.Shards]atomic.Int64

	// access is held for reading by calls, which only add to hot and change it. It is held
	// for writing to take rows out of hot, and to change the fields below.
	access sync.RWMutex
	cold   *sharedCold
	hand   int // the shard to evict from next
	history

	reserved [][]uint64
}

// New returns an empty store, which has yet to touch the disk.
func New(width, servers int, budget int64, open Opener) *Store {
	s := &Store{layout: layout{width, servers}, open: open, budget: budget, cold: &sharedCold{Cold: noRows{}}}
	// Shards take turns to be evicted from, so each one's index is sized for twice the mean.
	const indexBytes = 28
	// The disk's filters count twice, since the collector frees those it replaces only later.
	s.capacity = (budget - 2*s.cacheBytes()) / int64(4*s.hotStride()+indexBytes)
	s.evictAt.Store(s.capacity)
	s.hot, s.history = rowstore.New(width+stateWidth, servers), newHistory(budget)
	return s
}

// Budget returns the memory that the store was given, in bytes.
func (s *Store) Budget() int64 { return s.budget }

func (s *Store) cacheBytes() int64 { return s.budget / 8 }

// Release implements rowstore.Rows.
func (s *Store) Release() {
	s.hot.Release()
	s.cold.release()
}

// Size implements rowstore.Rows. It does not wait for the disk.
func (s *Store) Size() (rows, bytes int64) {
	for shard := range s.rows {
		rows += s.rows[shard].Load()
	}
	_, bytes = s.hot.Size()
	return rows, bytes
}

// Read implements rowstore.Rows. It works on a full disk too.
func (s *Store) Read(keys []uint64, fn func(i int, row []float32)) error {
	hasRoom := s.makeRoom() == nil
	s.access.RLock()
	defer s.access.RUnlock()
	give := func(i int, row []float32) {
		if stateOf(row).has(isAbsent) {
			fn(i, nil)
		} else {
			fn(i, row[:s.width])
		}
	}
	missed := s.touch(keys, give)
	records, err := s.fetch(keys, missed)
	if err != nil {
		return err
	}
	for j, m := range missed {
		give(m.i, s.nth(records, j).Row())
	}
	if hasRoom {
		s.insert(records, 1)
	}
	return nil
}

// Upsert implements rowstore.Rows.
func (s *Store) Upsert(keys []uint64, fn func(i int, row []float32, created bool)) error {
	return s.withHotRows(keys, 1, func(i int, row []float32) {
		st := stateOf(row)
		created := st.has(isAbsent)
		if created {
			s.rows[ShardAt(s.position(keys[i]))].Add(1)
		}
		st.flags = st.flags&^isAbsent | isDirty | isChanged | isTrained
		fn(i, row[:s.width], created)
	})
}

// withHotRows brings the keys into memory, and then visits their rows with their states.
func (s *Store) withHotRows(keys []uint64, usage uint8, visit func(i int, row []float32)) error {
	noRoom := s.makeRoom()
	s.access.RLock()
	defer s.access.RUnlock()
	if err := s.bringIn(keys, usage, noRoom); err != nil {
		return err
	}
	s.hot.Update(keys, visit)
	return nil
}

// bringIn cannot fail if every key is hot.
func (s *Store) bringIn(keys []uint64, usage uint8, noRoom error) error {
	missed := s.touch(keys, func(int, []float32) {})
	if len(missed) > 0 && noRoom != nil {
		return noRoom
	}
	records, err := s.fetch(keys, missed)
	if err == nil {
		s.insert(records, usage)
	}
	return err
}

// Prefetch implements rowstore.Rows. It takes as many of the first keys as fit.
func (s *Store) Prefetch(keys []uint64) error {
	for batch := range slices.Chunk(keys[:min(int64(len(keys)), s.capacity)], batchKeys) {
		if err := s.withHotRows(batch, maxUsage, func(int, []float32) {}); err != nil {
			return err
		}
	}
	return nil
}

// Reserve implements rowstore.Rows.
func (s *Store) Reserve(keys []uint64) error {
	s.reserved = append(s.reserved, keys)
	return s.withHotRows(keys, 1, func(_ int, row []float32) { stateOf(row).flags |= isReserved })
}

// EndReservations implements rowstore.Rows.
func (s *Store) EndReservations() {
	s.access.RLock()
	defer s.access.RUnlock()
	for _, keys := range s.reserved {
		s.hot.Update(keys, func(_ int, row []float32) { stateOf(row).flags &^= isReserved })
	}
	s.reserved = nil
}
