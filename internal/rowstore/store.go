// Package rowstore keeps fixed-width rows of floats under uint64 keys, in
// sharded slabs behind an open-addressing index, with copy-on-write views.
package rowstore

import (
	"bytes"
	"math/bits"
	"runtime"
	"sync/atomic"

	"github.com/ckpt/ckpt/internal/mem"
)

// Shards is the number of equal ranges that a server's hashes are split into.
// Stored tables have one segment for each.
const Shards = 1 << shardBits

const shardBits = 6

// Locate returns the server and the shard of a key with this hash. Both rise
// with the hash.
func Locate(hash uint64, servers int) (server, shard int) {
	whole, fraction := bits.Mul64(hash, uint64(servers))
	return int(whole), int(fraction >> (64 - shardBits))
}

// A Store holds the rows of one server. Each row is read and written
// atomically. Callbacks run under a lock: they must not keep the row or call
// the store.
type Store struct {
	servers int
	stride  int
	arena   *arena
	users   atomic.Int32 // the owner, and each view
	shards  [Shards]shard
}

// New returns an empty store for one of several servers.
func New(width, servers int) *Store {
	s := &Store{servers: servers, stride: KeyWidth + width}
	const minPageBytes, minPerPage = 32 << 10, 16
	s.arena = &arena{pageBytes: max(minPageBytes, 1<<bits.Len(uint(minPerPage*4*s.stride)))}
	for i := range s.shards {
		s.shards[i].number, s.shards[i].records = i, newSlab(s.arena, s.stride)
	}
	s.users.Store(1)
	runtime.AddCleanup(s, (*arena).free, s.arena)
	return s
}

// Release frees the store as soon as its views are closed, rather than when the
// collector finds it. The store must not be used again.
func (s *Store) Release() {
	usersLeft := s.users.Add(-1)
	if usersLeft == 0 {
		s.arena.free()
	}
}

// Size returns the number of rows, and the bytes held for rows and indexes.
func (s *Store) Size() (rows, bytes int64) {
	for i := range s.shards {
		sh := &s.shards[i]
		sh.RLock()
		rows += int64(sh.records.len)
		bytes += sh.sinceCut.bytes() + sh.sinceExport.bytes() + 8*int64(cap(sh.served)+cap(sh.records.pages)+cap(sh.index.pages))
		sh.RUnlock()
	}
	return rows, bytes + s.arena.size()
}

// Read calls fn with the row of each keys[i], or nil if there is none.
func (s *Store) Read(keys []uint64, fn func(i int, row []float32)) {
	s.visit(keys, false, func(sh *shard, group []request) {
		for _, r := range group {
			if r.guess != nil {
				if record := sh.guessed(r); record.Key() == keys[r.i] {
					fn(r.i, record.Row())
					continue
				}
			}
			if id, found := sh.findRecord(keys[r.i], r.tag); found {
				fn(r.i, sh.records.at(id).Row())
			} else {
				fn(r.i, nil)
			}
		}
	})
}

// Upsert lets fn change the row of each keys[i], which is created as zeros if
// there is none. A repeated key is visited in order.
func (s *Store) Upsert(keys []uint64, fn func(i int, row []float32, created bool)) {
	s.visit(keys, true, func(sh *shard, group []request) {
		for _, r := range group {
			record, created := sh.upsert(keys[r.i], r.tag)
			fn(r.i, record.Row(), created)
		}
	})
}

// Update is Upsert for the rows that exist.
func (s *Store) Update(keys []uint64, fn func(i int, row []float32)) {
	s.visit(keys, true, func(sh *shard, group []request) {
		for _, r := range group {
			if id, found := sh.findRecord(keys[r.i], r.tag); found {
				fn(r.i, sh.edit(id).Row())
			}
		}
	})
}

// Delete removes the rows that exist.
func (s *Store) Delete(keys []uint64) {
	s.visit(keys, true, func(sh *shard, group []request) {
		for _, r := range group {
			if id, found := sh.findRecord(keys[r.i], r.tag); found {
				sh.remove(id)
			}
		}
	})
}

// Sweep lets fn change or drop every row. A row whose bits stay the same does
// not count as changed.
func (s *Store) Sweep(fn func(key uint64, row []float32) (keep bool)) {
	scratch := make([]float32, s.stride-KeyWidth)
	for i := range s.shards {
		sh := &s.shards[i]
		sh.Lock()
		for id := sh.records.len; id > 0; { // backwards, as remove moves the last record
			id--
			record := sh.records.at(id)
			copy(scratch, record.Row())
			keep := fn(record.Key(), scratch)
			if !keep {
				sh.remove(id)
			} else if !SameBits(scratch, record.Row()) {
				copy(sh.edit(id).Row(), scratch)
			}
		}
		sh.Unlock()
	}
}

// EachInShard gives fn the records themselves, which stay in place until one is deleted.
// Views and deltas do not see what it changes.
func (s *Store) EachInShard(shard int, fn func(Record)) {
	sh := &s.shards[shard]
	sh.Lock()
	defer sh.Unlock()
	for id := range sh.records.len {
		fn(sh.records.at(id))
	}
}

// SameBits reports whether a and b are equal bit for bit.
func SameBits(a, b []float32) bool { return bytes.Equal(mem.Bytes(a), mem.Bytes(b)) }
