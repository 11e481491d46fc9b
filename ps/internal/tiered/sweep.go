package tiered

import (
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/internal/rowstore"
)

func eachShard(fn func(shard int) error) error {
	var group errgroup.Group
	group.SetLimit(min(runtime.GOMAXPROCS(0), 8))
	for shard := range rowstore.Shards {
		group.Go(func() error { return fn(shard) })
	}
	return group.Wait()
}

// Sweep implements rowstore.Rows. It writes a second copy of the disk's rows and then
// switches to that, so a failure changes nothing. Calls wait meanwhile.
func (s *Store) Sweep(fn func(row []float32) (keep bool)) (deleted int64, _ error) {
	s.access.Lock()
	defer s.access.Unlock()
	if err := s.flush(); err != nil {
		return 0, err
	}
	cold, err := s.open(s.cacheBytes())
	if err != nil {
		return 0, err
	}
	recounted := s.forRecount()
	var kept [rowstore.Shards]int64
	err = eachShard(func(shard int) error {
		return cold.Write(func(put Put) (err error) {
			kept[shard], err = s.sweepShard(shard, s.newSweeper(fn), recounted, put)
			return err
		})
	})
	if err != nil {
		cold.Close()
		return 0, err
	}

	recounted.endRecount()
	s.cold.release()
	s.cold, s.history = &sharedCold{Cold: cold}, *recounted
	sweep := s.newSweeper(fn)
	for shard := range rowstore.Shards {
		deleted += s.rows[shard].Swap(kept[shard]) - kept[shard]
		s.hot.EachInShard(shard, func(record rowstore.Record) {
			st := stateOf(record)
			if st.has(isAbsent) {
				return
			}
			keep := sweep(record)
			if !keep {
				clear(record.Row()[:s.width+stampsWidth])
				st.flags |= isAbsent
			}
		})
	}
	return deleted, nil
}

// newSweeper applies fn to records, and stamps those that it changes.
func (s *Store) newSweeper(fn func(row []float32) bool) func(rowstore.Record) (keep bool) {
	before := make([]float32, s.width)
	return func(record rowstore.Record) bool {
		row := record.Row()[:s.width]
		copy(before, row)
		keep := fn(row)
		if st := stateOf(record); !rowstore.SameBits(before, row) {
			st.changedAt, st.trainedAt = s.clock, s.clock
		}
		return keep
	}
}

func (s *Store) sweepShard(shard int, sweep func(rowstore.Record) bool, recounted *history, put Put) (kept int64, err error) {
	err = s.scanShard(s.cold, shard, func(record rowstore.Record) error {
		keep := sweep(record)
		if !keep {
			recounted.noteDeletion(record.Key(), shard)
			return nil
		}
		kept++
		position := s.position(record.Key())
		recounted.recount(stateOf(record), position)
		return put(position, s.encode(record))
	})
	return kept, err
}
