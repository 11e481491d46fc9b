package tiered

import (
	"slices"

	"github.com/ckpt/ckpt/internal/rowstore"
)

// An export implements rowstore.Exported.
type export struct {
	*view
	store       *Store
	changes     *tracker
	servedSince uint32
	served      [rowstore.Shards]int64
}

// Export implements rowstore.Rows.
func (s *Store) Export() (rowstore.Exported, error) {
	s.access.Lock()
	defer s.access.Unlock()
	all, err := s.freeze()
	if err != nil {
		return nil, err
	}
	return &export{all, s, s.restart(&s.sinceExport), s.servedSince, s.served}, nil
}

func (e *export) KnowsChanges() bool { return e.changes.isRunning() }

// A selection implements rowstore.Selected.
type selection struct {
	view
	store *Store
}

// Select reads the candidates once to count them.
func (e *export) Select(delta bool, keep func(row []float32) bool) (rowstore.Selected, error) {
	s := &selection{view{layout: e.layout, snapshot: e.snapshot}, e.store}
	s.shows = func(record rowstore.Record) bool {
		return (!delta || e.changes.covers(stateOf(record).trainedAt)) && keep(record.Row()[:e.width])
	}
	var served [rowstore.Shards]int64
	if delta {
		s.changes, served = e.changes, e.served
	}
	err := eachShard(func(shard int) error {
		return s.each(shard, func(record rowstore.Record) error {
			s.counts[shard]++
			if !delta || stateOf(record).servedAt < e.servedSince {
				served[shard]++
			}
			return nil
		})
	})
	for _, count := range served {
		s.total += count
	}
	return s, err
}

// Commit takes the rows through memory, a batch at a time, so training goes on meanwhile.
func (s *selection) Commit(column int, _ bool) (err error) {
	store := s.store
	if s.changes == nil {
		store.access.Lock()
		store.servedSince, store.served = store.clock, [rowstore.Shards]int64{}
		store.access.Unlock()
	}
	buffer := s.Buffer()
	for shard := 0; shard < rowstore.Shards && err == nil; shard++ {
		marker := servedMarker{store: store, shard: shard, column: column, isDeleted: map[uint64]bool{}}
		err = s.Read(shard, buffer, marker.mark)
	}
	if err != nil {
		store.access.Lock()
		store.sinceExport.stop()
		store.access.Unlock()
	}
	return err
}

// A servedMarker commits one shard of a selection.
type servedMarker struct {
	store         *Store
	shard, column int
	// The next export deletes these, even if they have been created again.
	isDeleted     map[uint64]bool
	deletionsRead int
}

func (m *servedMarker) mark(records []float32) error {
	s := m.store
	var keys []uint64
	var seen []float32
	for record := range slices.Chunk(rowstore.Record(records), s.stride()) {
		keys, seen = append(keys, record.Key()), append(seen, record.Row()[m.column])
	}
	noRoom := s.makeRoom()
	s.access.RLock() // enough for served: every other writer of it holds access for writing
	defer s.access.RUnlock()
	if err := s.bringIn(keys, 0, noRoom); err != nil {
		return err
	}
	for deleted := s.sinceExport.shards[m.shard].deleted; m.deletionsRead < len(deleted); m.deletionsRead++ {
		m.isDeleted[deleted[m.deletionsRead]] = true
	}
	s.hot.Update(keys, func(i int, row []float32) {
		st := stateOf(row)
		if st.has(isAbsent) {
			return
		}
		if st.servedAt < s.servedSince && !m.isDeleted[keys[i]] {
			st.servedAt, st.flags = s.clock, st.flags|isDirty
			s.served[m.shard]++
		}
		if seen[i] != 0 {
			row[m.column], st.flags = max(row[m.column]-seen[i], 0), st.flags|isDirty|isChanged
		}
	})
	return nil
}
