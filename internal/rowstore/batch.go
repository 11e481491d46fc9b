package rowstore

import (
	"unsafe"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/prefetch"
	"github.com/ckpt/ckpt/internal/rowrule"
)

const (
	// A larger call is served in pieces, so that no lock is held for long.
	batchKeys = 8192
	// This many lookups wait for memory together, and their rows fit the first-level cache.
	groupKeys = 128
)

// A request is one key of a call.
type request struct {
	i     int // position in the call
	tag   uint32
	guess *float32 // the first record with the same tag, which is nearly always the key's
}

type batch struct {
	hashes   [batchKeys]uint64
	requests [batchKeys]request
}

var batches = mem.Pool{New: func() any { return new(batch) }}

// visit calls fn, under the shard's lock, on groups of keys that share a shard.
// Within a shard, keys keep their order.
func (s *Store) visit(keys []uint64, write bool, fn func(*shard, []request)) {
	b := batches.Get().(*batch)
	defer batches.Put(b)
	for first := 0; first < len(keys); first += batchKeys {
		ends := b.sort(keys[first:min(first+batchKeys, len(keys))], first, s.servers)
		start := 0
		for i, end := range ends {
			for ; start < end; start = min(start+groupKeys, end) {
				s.shards[i].serve(b.requests[start:min(start+groupKeys, end)], write, fn)
			}
		}
	}
}

// sort groups the keys by shard, and returns where each shard's requests end.
func (b *batch) sort(keys []uint64, first, servers int) (ends [Shards]int) {
	hashes := b.hashes[:len(keys)]
	for i, key := range keys {
		hashes[i] = rowrule.Mix(key)
		_, shard := Locate(hashes[i], servers)
		ends[shard]++
	}
	start := 0
	for shard, count := range ends {
		ends[shard], start = start, start+count
	}
	for i, hash := range hashes {
		_, shard := Locate(hash, servers)
		r := &b.requests[ends[shard]]
		r.i, r.tag = first+i, uint32(hash)
		ends[shard]++
	}
	return ends
}

func (s *shard) serve(group []request, write bool, fn func(*shard, []request)) {
	if write {
		s.Lock()
		defer s.Unlock()
	} else {
		s.RLock()
		defer s.RUnlock()
	}
	s.warm(group)
	fn(s, group)
	for i := range group {
		group[i].guess = nil
	}
}

// warm sets the guesses, and starts their records on the way into the cache.
func (s *shard) warm(group []request) {
	if s.records.len == 0 {
		return
	}
	for _, r := range group {
		prefetch.Line(unsafe.Pointer(s.index.at(s.index.home(r.tag))))
	}
	bytes := uintptr(min(s.records.stride, 32) * 4)
	for i, r := range group {
		if _, e := s.index.probe(s.index.home(r.tag), r.tag); e != 0 {
			group[i].guess = s.records.address(e.id())
			prefetch.Span(unsafe.Pointer(group[i].guess), bytes)
		}
	}
}

func (s *shard) guessed(r request) Record { return unsafe.Slice(r.guess, s.records.stride) }
