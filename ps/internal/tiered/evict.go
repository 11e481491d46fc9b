package tiered

import (
	"slices"
	"sync"

	"github.com/ckpt/ckpt/internal/rowstore"
)

// makeRoom evicts rows if there are too many. After an error they are all still hot.
func (s *Store) makeRoom() error {
	if s.hotRows.Load() <= s.evictAt.Load() {
		return nil
	}
	s.access.Lock()
	defer s.access.Unlock()
	if s.hotRows.Load() <= s.evictAt.Load() {
		return nil
	}
	slack := s.capacity / 32
	// The hand may start in mid-turn, and then needs a turn for each use of a row and one more.
	for turn := 0; turn < maxUsage+2 && s.hotRows.Load() > s.capacity-slack; turn++ {
		if err := s.evict(s.hotRows.Load() - s.capacity + slack); err != nil {
			return err
		}
	}
	// If reserved rows take all the room, do not search again at every call.
	s.evictAt.Store(max(s.capacity, s.hotRows.Load()+slack))
	return nil
}

// evict moves the hand until it has found enough unused rows, or has ended a turn.
func (s *Store) evict(wanted int64) error {
	var keys []uint64
	var dirty []rowstore.Record
	for ; s.hand < rowstore.Shards && int64(len(keys)) < wanted; s.hand++ {
		s.hot.EachInShard(s.hand, func(record rowstore.Record) {
			switch st := stateOf(record); {
			case st.has(isReserved):
			case st.usage > 0:
				st.usage--
			case st.has(isDirty):
				dirty = append(dirty, record)
				fallthrough
			default:
				keys = append(keys, record.Key())
			}
		})
	}
	s.hand %= rowstore.Shards
	if err := s.writeBack(dirty); err != nil {
		return err
	}
	s.hot.Delete(keys)
	s.hotRows.Add(-int64(len(keys)))
	return nil
}

// flush writes every changed row to disk. They stay hot.
func (s *Store) flush() error {
	openCold := sync.OnceValue(s.openCold)
	return eachShard(func(shard int) error {
		var dirty []rowstore.Record
		s.hot.EachInShard(shard, func(record rowstore.Record) {
			if stateOf(record).has(isDirty) {
				dirty = append(dirty, record)
			}
		})
		if len(dirty) == 0 {
			return nil
		}
		if err := openCold(); err != nil {
			return err
		}
		return s.writeBack(dirty)
	})
}

// writeBack takes hot records, and makes them clean. Calls for different shards may overlap once the disk is open.
func (s *Store) writeBack(dirty []rowstore.Record) error {
	if len(dirty) == 0 {
		return nil
	}
	if err := s.openCold(); err != nil {
		return err
	}
	for _, record := range dirty {
		s.noteChange(stateOf(record), s.position(record.Key()))
	}
	if err := s.writeRun(len(dirty), func(i int) rowstore.Record { return dirty[i] }); err != nil {
		return err
	}
	for _, record := range dirty {
		stateOf(record).flags &^= isDirty | isChanged | isTrained
	}
	return nil
}

func (s *Store) openCold() error {
	if s.cold.Cold != (noRows{}) {
		return nil
	}
	cold, err := s.open(s.cacheBytes())
	if err == nil {
		s.cold = &sharedCold{Cold: cold}
	}
	return err
}

// writeRun sorts records of distinct keys, and writes them.
func (s *Store) writeRun(count int, record func(i int) rowstore.Record) error {
	scratch := sortScratches.Get().(*sortScratch)
	defer sortScratches.Put(scratch)
	order := slices.Grow(scratch.items[:0], count)
	for i := range count {
		order = append(order, placed{s.position(record(i).Key()), i})
	}
	scratch.items = order
	sortByPosition(order)
	return s.cold.Write(func(put Put) error {
		for _, next := range order {
			if err := put(next.position, s.encode(record(next.i))); err != nil {
				return err
			}
		}
		return nil
	})
}
