package rowstore

import (
	"math"
	"math/bits"
	"runtime"
	"slices"
)

// A View is a store's records as they were at one moment. Writers copy a record
// for it before they first change that record, so it costs memory in proportion
// to what changes while it is open.
type View struct {
	store      *Store
	frozen     *[Shards]shardView
	selections [Shards]selection
	total      int64
}

// A selection is what a view shows of one shard. The zero selection is all of it.
type selection struct {
	partial  bool
	selected bitmap
	deleted  []uint64
}

func (s *selection) has(id uint32) bool { return !s.partial || s.selected.has(id) }

// A shardView is guarded by the lock of its shard.
type shardView struct {
	len    uint32 // the shard's, at that moment
	wanted selection

	copies slab
	copyOf []uint32 // by record number: its place in copies plus one, or 0
}

// Freeze returns a view of every record. Shards are frozen one after another,
// so the caller must hold back writers to get a single moment.
func (s *Store) Freeze() *View {
	return s.freeze(func(*shard) selection { return selection{} })
}

// Cut is Freeze for a checkpoint: it also starts tracking changes afresh. If
// delta is set and every change since the last Cut is known, the view holds
// only those changes.
func (s *Store) Cut(delta bool) (v *View, isDelta bool) {
	for i := range s.shards {
		delta = delta && s.shards[i].sinceCut.isRunning
	}
	return s.freeze(func(sh *shard) selection {
		changes := sh.sinceCut.restart()
		if !delta {
			return selection{}
		}
		return selection{true, changes.changed, changes.deleted}
	}), delta
}

func (s *Store) freeze(choose func(*shard) selection) *View {
	s.users.Add(1)
	v := &View{store: s, frozen: new([Shards]shardView)}
	for i := range s.shards {
		sh := &s.shards[i]
		sh.Lock()
		v.selections[i] = choose(sh)
		v.frozen[i] = shardView{len: sh.records.len, wanted: v.selections[i], copies: newSlab(s.arena, s.stride)}
		v.total += int64(sh.records.len)
		sh.views = append(sh.views, &v.frozen[i])
		sh.Unlock()
	}
	return v
}

// Close ends the view. It must be called once, after the last read.
func (v *View) Close() {
	for i := range Shards {
		v.letGo(i)
	}
	v.store.Release()
}

// letGo ends the view of one shard. It may be repeated.
func (v *View) letGo(shard int) {
	sh, view := &v.store.shards[shard], &v.frozen[shard]
	sh.Lock()
	sh.views = slices.DeleteFunc(sh.views, func(other *shardView) bool { return other == view })
	sh.Unlock()
	v.store.arena.giveBack(view.copies.pages)
	*view = shardView{}
}

func (v *shardView) preserve(id uint32, record Record) {
	if id >= v.len || !v.wanted.has(id) {
		return
	}
	if v.copyOf == nil {
		v.copyOf = make([]uint32, v.len)
	}
	if v.copyOf[id] == 0 {
		copy(v.copies.push(), record)
		v.copyOf[id] = v.copies.len
	}
}

// at returns a record of the view. Whatever was deleted or moved since has a copy.
func (v *shardView) at(sh *shard, id uint32) Record {
	if v.copyOf != nil && v.copyOf[id] != 0 {
		return v.copies.at(v.copyOf[id] - 1)
	}
	return sh.records.at(id)
}

// Total is the number of rows that the store had.
func (v *View) Total() int64 { return v.total }

// Len is the number of records that Read gives for a shard.
func (v *View) Len(shard int) int64 {
	if v.selections[shard].partial {
		return v.selections[shard].selected.count()
	}
	return int64(v.frozen[shard].len)
}

// Deleted returns the keys that a delta removes from a shard before its records
// are applied.
func (v *View) Deleted(shard int) []uint64 { return v.selections[shard].deleted }

// IsSorted implements Frozen.
func (v *View) IsSorted() bool { return false }

// Buffer returns scratch space for Read.
func (v *View) Buffer() []float32 { return NewBuffer(v.store.stride) }

// NewBuffer returns room for records that stays in the processor's cache.
func NewBuffer(stride int) []float32 {
	const floats = 64 << 10
	return make([]float32, 0, max(floats, 64*stride))
}

// Read passes copies of a shard's records to fn, a few at a time and the same
// on every call. No lock is held while fn runs. The buffer is from Buffer, or nil.
func (v *View) Read(shard int, buffer []float32, fn func(records []float32) error) error {
	sh, view := &v.store.shards[shard], &v.frozen[shard]
	if buffer == nil && view.len > 0 {
		buffer = v.Buffer()
	}
	for id := uint32(0); id < view.len; {
		sh.RLock()
		if shown := &v.selections[shard]; shown.partial {
			buffer, id = view.appendSelected(sh, shown.selected, buffer[:0], id)
		} else {
			buffer, id = view.appendAll(sh, buffer[:0], id)
		}
		sh.RUnlock()
		if err := fn(buffer); err != nil {
			return err
		}
	}
	return nil
}

// appendAll fills buffer from record id on, and returns the next record's number.
func (v *shardView) appendAll(sh *shard, buffer []float32, id uint32) ([]float32, uint32) {
	stride := sh.records.stride
	end := min(v.len, id+uint32(cap(buffer))/stride)
	for id < end {
		var records []float32
		if v.copyOf == nil {
			records = sh.records.run(id, end)
		} else {
			records = v.at(sh, id)
		}
		buffer = append(buffer, records...)
		id += uint32(len(records)) / stride
	}
	return buffer, id
}

// appendSelected is appendAll for a partial view. It takes whole words of the
// selection, and finds their records before it copies any, so that the cache
// misses on scattered records overlap.
func (v *shardView) appendSelected(sh *shard, selected bitmap, buffer []float32, id uint32) ([]float32, uint32) {
	var found [2 * groupKeys]Record
	for int(id/64) < len(selected) {
		room, n := min(len(found), (cap(buffer)-len(buffer))/int(sh.records.stride)), 0
		if room < 64 {
			return buffer, id
		}
		for ; n+64 <= room && int(id/64) < len(selected); id += 64 {
			for word := selected[id/64]; word != 0; word &= word - 1 {
				found[n] = v.at(sh, id+uint32(bits.TrailingZeros64(word)))
				n++
			}
		}
		var loaded uint64
		for _, record := range found[:n] {
			loaded |= record.Key() | uint64(math.Float32bits(record[len(record)-1]))
		}
		runtime.KeepAlive(loaded)
		for _, record := range found[:n] {
			buffer = append(buffer, record...)
		}
	}
	return buffer, v.len
}
