package tiered

import (
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/rowstore"
)

// A view is some of the records in a snapshot of the disk.
type view struct {
	layout
	cold     *sharedCold
	snapshot Reader
	total    int64
	counts   [rowstore.Shards]int64
	// changes, if set, narrows the view to a delta. So does shows, to any records.
	changes *tracker
	shows   func(rowstore.Record) bool
}

// freeze needs access for writing.
func (s *Store) freeze() (*view, error) {
	if err := s.flush(); err != nil {
		return nil, err
	}
	s.cold.views.Add(1)
	v := &view{layout: s.layout, cold: s.cold, snapshot: s.cold.Snapshot()}
	for shard := range v.counts {
		v.counts[shard] = s.rows[shard].Load()
		v.total += v.counts[shard]
	}
	return v, nil
}

// Freeze implements rowstore.Rows.
func (s *Store) Freeze() (rowstore.Frozen, error) {
	s.access.Lock()
	defer s.access.Unlock()
	v, err := s.freeze()
	if err != nil {
		return nil, err
	}
	return v, nil
}

// Cut implements rowstore.Rows.
func (s *Store) Cut(delta bool) (_ rowstore.Frozen, isDelta bool, _ error) {
	s.access.Lock()
	defer s.access.Unlock()
	v, err := s.freeze()
	if err != nil {
		return nil, false, err
	}
	changes := s.restart(&s.sinceCut)
	if !delta || !changes.isRunning() {
		return v, false, nil
	}
	v.changes, v.shows = changes, func(record rowstore.Record) bool { return changes.covers(stateOf(record).changedAt) }
	for shard := range v.counts {
		v.counts[shard] = changes.shards[shard].changed
	}
	return v, true, nil
}

func (v *view) Total() int64        { return v.total }
func (v *view) Len(shard int) int64 { return v.counts[shard] }
func (v *view) IsSorted() bool      { return true }
func (v *view) Buffer() []float32   { return rowstore.NewBuffer(v.stride()) }

func (v *view) Deleted(shard int) []uint64 {
	if v.changes == nil {
		return nil
	}
	return v.changes.shards[shard].deleted
}

func (v *view) Close() {
	v.snapshot.Close()
	v.cold.release()
}

// Read fails rather than give other records than were counted.
func (v *view) Read(shard int, buffer []float32, fn func(records []float32) error) error {
	if buffer == nil {
		buffer = v.Buffer()
	}
	buffer = buffer[:0]
	var count int64
	stride := v.stride()
	add := func(_ uint64, record []byte) error {
		buffer = buffer[:len(buffer)+stride]
		copy(mem.Bytes(buffer[len(buffer)-stride:]), record)
		count++
		if cap(buffer)-len(buffer) >= stride {
			return nil
		}
		full := buffer
		buffer = buffer[:0]
		return fn(full)
	}
	var err error
	if v.shows == nil { // no stamp matters, so nothing needs decoding
		err = v.snapshot.Scan(shard, add)
	} else {
		err = v.each(shard, func(record rowstore.Record) error { return add(0, mem.Bytes(record)) })
	}
	if err != nil {
		return err
	}
	if count != v.counts[shard] {
		return fmt.Errorf("the disk gave %d rows of a segment that has %d", count, v.counts[shard])
	}
	return fn(buffer)
}

// each visits the records of a shard that shows accepts, in order, with their stamps.
func (v *view) each(shard int, fn func(rowstore.Record) error) error {
	ifShown := func(record rowstore.Record) error {
		if !v.shows(record) {
			return nil
		}
		return fn(record)
	}
	if v.changes == nil || v.changes.shards[shard].changed > int64(v.changes.maxListed) {
		return v.scanShard(v.snapshot, shard, ifShown)
	}
	positions := slices.Clone(v.changes.shards[shard].positions)
	slices.Sort(positions)
	record := make(rowstore.Record, v.hotStride())
	return v.snapshot.Get(positions, func(_ int, value []byte) error {
		if err := v.decode(record, value); err != nil {
			return err
		}
		return ifShown(record)
	})
}
