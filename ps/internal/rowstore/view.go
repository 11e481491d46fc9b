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
	store  *Store
	shards [Shards]shardView
}

// A shardView is guarded by the lock of its shard.
type shardView struct {
	len      uint32 // the shard's, at that moment
	partial  bool   // only the selected records are in the view
	selected bitmap
	deleted  []uint64

	copies slab
	copyOf []uint32 // by record number: its place in copies plus one, or 0
}

// Freeze returns a view of every record. Shards are frozen one after another,
// so the caller must hold back writers to get a single moment.
func (s *Store) Freeze() *View {
	return s.freeze(func(*shard, *shardView) {})
}

// Cut is Freeze for a checkpoint: it also starts tracking changes afresh. If
// delta is set and every change since the last Cut is known, the view holds
// only those changes.
func (s *Store) Cut(delta bool) (v *View, isDelta bool) {
	for i := range s.shards {
		delta = delta && s.shards[i].tracking
	}
	return s.freeze(func(sh *shard, view *shardView) {
		if delta {
			view.partial, view.selected, view.deleted = true, sh.changed, sh.deleted
		}
		sh.tracking, sh.changed, sh.deleted = true, nil, nil
	}), delta
}

func (s *Store) freeze(prepare func(*shard, *shardView)) *View {
	s.users.Add(1)
	v := &View{store: s}
	for i := range s.shards {
		sh, view := &s.shards[i], &v.shards[i]
		sh.Lock()
		view.len, view.copies = sh.records.len, newSlab(s.arena, s.stride)
		prepare(sh, view)
		sh.views = append(sh.views, view)
		sh.Unlock()
	}
	return v
}

// Close ends the view. It must be called once, after the last read.
func (v *View) Close() {
	for i := range v.shards {
		sh, view := &v.store.shards[i], &v.shards[i]
		sh.Lock()
		sh.views = slices.DeleteFunc(sh.views, func(other *shardView) bool { return other == view })
		sh.Unlock()
		v.store.arena.giveBack(view.copies.pages)
		*view = shardView{}
	}
	v.store.Release()
}

func (v *shardView) preserve(id uint32, record Record) {
	if id >= v.len || v.partial && !v.selected.has(id) {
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
func (v *View) Total() (rows int64) {
	for i := range v.shards {
		rows += int64(v.shards[i].len)
	}
	return rows
}

// Len is the number of records that Read gives for a shard.
func (v *View) Len(shard int) (records int64) {
	view := &v.shards[shard]
	if !view.partial {
		return int64(view.len)
	}
	for _, word := range view.selected {
		records += int64(bits.OnesCount64(word))
	}
	return records
}

// Deleted returns the keys that a delta removes from a shard before its records
// are applied.
func (v *View) Deleted(shard int) []uint64 { return v.shards[shard].deleted }

// Select narrows a view from Freeze to the rows that keep accepts.
func (v *View) Select(keep func(row []float32) bool) {
	for i := range v.shards {
		var selected bitmap
		var id uint32
		_ = v.Read(i, nil, func(records []float32) error { // fails only if this function does
			for record := range slices.Chunk(records, v.store.stride) {
				if keep(Record(record).Row()) {
					selected.add(id)
				}
				id++
			}
			return nil
		})
		sh := &v.store.shards[i]
		sh.Lock()
		v.shards[i].partial, v.shards[i].selected = true, selected
		sh.Unlock()
	}
}

// Buffer returns scratch space for Read that stays in the processor's cache.
func (v *View) Buffer() []float32 {
	const floats = 64 << 10
	return make([]float32, 0, max(floats, 64*v.store.stride))
}

// Read passes copies of a shard's records to fn, a few at a time and the same
// on every call. No lock is held while fn runs. The buffer is from Buffer, or nil.
func (v *View) Read(shard int, buffer []float32, fn func(records []float32) error) error {
	sh, view := &v.store.shards[shard], &v.shards[shard]
	if buffer == nil && view.len > 0 {
		buffer = v.Buffer()
	}
	for id := uint32(0); id < view.len; {
		sh.RLock()
		if view.partial {
			buffer, id = view.appendSelected(sh, buffer[:0], id)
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
func (v *shardView) appendSelected(sh *shard, buffer []float32, id uint32) ([]float32, uint32) {
	var found [2 * groupKeys]Record
	for int(id/64) < len(v.selected) {
		room, n := min(len(found), (cap(buffer)-len(buffer))/int(sh.records.stride)), 0
		if room < 64 {
			return buffer, id
		}
		for ; n+64 <= room && int(id/64) < len(v.selected); id += 64 {
			for word := v.selected[id/64]; word != 0; word &= word - 1 {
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
