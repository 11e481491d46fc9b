package rowstore

import (
	"fmt"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/internal/rowrule"
)

// Load stores those of the records that belong to this server. It is fastest
// when they come grouped by shard.
func (s *Store) Load(records []float32, server int) {
	s.eachOwn(records, server, func(sh *shard, record Record, tag uint32) {
		stored, _ := sh.upsert(record.Key(), tag)
		copy(stored, record)
	})
}

func (s *Store) eachOwn(records []float32, server int, fn func(sh *shard, record Record, tag uint32)) {
	var held *shard
	for ; len(records) > 0; records = records[s.stride:] {
		record := Record(records[:s.stride])
		hash := rowrule.Mix(record.Key())
		owner, i := Locate(hash, s.servers)
		if owner != server {
			continue
		}
		if sh := &s.shards[i]; sh != held {
			if held != nil {
				held.Unlock()
			}
			held = sh
			held.Lock()
		}
		fn(held, record, uint32(hash))
	}
	if held != nil {
		held.Unlock()
	}
}

// A Builder fills an empty store with records of distinct keys. Indexing them
// all at once is faster than Load.
type Builder struct {
	store *Store
	tags  [Shards][]uint32 // by record number, under the shard's lock
	hint  int
}

// Build returns a builder for about this many rows. The store must not be used
// until Finish.
func (s *Store) Build(rows int64) *Builder {
	return &Builder{store: s, hint: int(rows / Shards * 21 / 20)} // shards are not quite even
}

// Add appends those of the records that belong to this server. It is safe for
// concurrent use.
func (b *Builder) Add(records []float32, server int) {
	b.store.eachOwn(records, server, func(sh *shard, record Record, tag uint32) {
		tags := &b.tags[sh.number]
		if *tags == nil {
			*tags = make([]uint32, 0, b.hint)
		}
		*tags = append(*tags, tag)
		copy(sh.records.push(), record)
	})
}

// Finish indexes the records. If it finds a key twice, the store is unusable.
func (b *Builder) Finish() error {
	var group errgroup.Group
	workers := min(runtime.GOMAXPROCS(0), Shards)
	for worker := range workers {
		group.Go(func() error {
			var scratch []entry
			for i := worker; i < Shards; i += workers {
				tags := b.tags[i]
				scratch = slices.Grow(scratch[:0], len(tags))[:len(tags)]
				if err := b.store.shards[i].indexAll(tags, scratch, b.hint); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

// indexAll indexes a shard's records, given their tags and room for as many
// entries. The index is made large enough for room, so that deltas do not rebuild it.
//
// It first sorts them coarsely by slot, so that it fills the index from
// one end to the other instead of missing the cache on every record.
func (s *shard) indexAll(tags []uint32, sorted []entry, room int) error {
	const groupBits = 8
	var next [1<<groupBits + 1]int
	for _, tag := range tags {
		next[tag>>(32-groupBits)+1]++
	}
	for i := range 1 << groupBits {
		next[i+1] += next[i]
	}
	for id, tag := range tags {
		at := &next[tag>>(32-groupBits)]
		sorted[*at] = newEntry(tag, uint32(id))
		*at++
	}

	if len(tags) > 0 {
		s.index.reserve(s.records.arena, max(len(tags), room))
	}
	for _, e := range sorted {
		slot, other := s.index.probe(s.index.home(e.tag()), e.tag())
		if other != 0 { // rare, so most records are not read again
			key := s.records.at(e.id()).Key()
			slot, other = s.findSlot(key, e.tag())
			if other != 0 {
				return fmt.Errorf("key %d has two rows", key)
			}
		}
		*s.index.at(slot) = e
	}
	return nil
}
