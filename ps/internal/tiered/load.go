package tiered

import (
	"slices"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
)

// A Loader fills a store that is not in use yet, straight to disk. Several may work at once,
// and no key may come twice.
type Loader struct {
	store  *Store
	server int
	run    []float32
}

// NewLoader returns a loader that passes over the records of other servers.
func (s *Store) NewLoader(server int) (*Loader, error) {
	s.access.Lock()
	defer s.access.Unlock()
	return &Loader{store: s, server: server}, s.openCold()
}

// Add takes records as a view gives them.
func (l *Loader) Add(records []float32) error {
	s := l.store
	runFloats := int(min(max(s.budget/128, 1<<20), 64<<20) / 4)
	if l.run == nil {
		l.run = make([]float32, 0, min(runFloats+s.hotStride(), 1<<20))
	}
	var noState [stateWidth]float32
	for record := range slices.Chunk(rowstore.Record(records), s.stride()) {
		if server, _ := rowstore.Locate(rowrule.Mix(record.Key()), s.servers); server != l.server {
			continue
		}
		l.run = append(append(l.run, record...), noState[:]...)
		if len(l.run) >= runFloats {
			if err := l.Flush(); err != nil {
				return err
			}
		}
	}
	return nil
}

// Flush writes what has been added. It is called last.
func (l *Loader) Flush() error {
	s, run := l.store, l.run
	l.run = run[:0]
	var added [rowstore.Shards]int64
	for record := range slices.Chunk(rowstore.Record(run), s.hotStride()) {
		added[ShardAt(s.position(record.Key()))]++
	}
	for shard, count := range added {
		s.rows[shard].Add(count)
	}
	return s.writeRun(len(run)/s.hotStride(), func(i int) rowstore.Record { return s.nth(run, i) })
}
