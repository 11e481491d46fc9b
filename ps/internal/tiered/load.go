package tiered

import (
	"slices"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
)

// Load fills a store that is not in use yet, straight to disk, with the records that read adds as a
// view gives them. It passes over those of other servers. Several calls may work at once, and no
// key may come twice.
func (s *Store) Load(server int, read func(add func(records []float32) error) error) error {
	s.access.Lock()
	err := s.openCold()
	s.access.Unlock()
	if err != nil {
		return err
	}
	l := &loader{store: s, server: server, record: make(rowstore.Record, s.hotStride())}
	err = s.cold.Write(func(put Put) error {
		return read(func(records []float32) error { return l.add(records, put) })
	})
	if err != nil {
		return err
	}
	for shard, count := range l.added {
		s.rows[shard].Add(count)
	}
	return l.writeUnsorted()
}

// A loader puts records on the disk as they come while their positions rise, as they do when a table
// with a disk has saved them. It sorts the others in batches.
type loader struct {
	store  *Store
	server int
	added  [rowstore.Shards]int64

	record   rowstore.Record // with an empty state
	last     uint64          // the highest position so far
	unsorted []float32
}

func (l *loader) add(records []float32, put Put) error {
	s := l.store
	batchFloats := int(min(max(s.budget/128, 1<<20), 64<<20) / 4)
	for record := range slices.Chunk(rowstore.Record(records), s.stride()) {
		if server, _ := rowstore.Locate(rowrule.Mix(record.Key()), s.servers); server != l.server {
			continue
		}
		position := s.position(record.Key())
		l.added[ShardAt(position)]++
		copy(l.record, record)
		var err error
		if position > l.last {
			l.last, err = position, put(position, s.encode(l.record))
		} else {
			l.unsorted = append(l.unsorted, l.record...)
		}
		if err == nil && len(l.unsorted) >= batchFloats {
			err = l.writeUnsorted()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (l *loader) writeUnsorted() error {
	s, batch := l.store, l.unsorted
	l.unsorted = batch[:0]
	return s.writeRun(len(batch)/s.hotStride(), func(i int) rowstore.Record { return s.nth(batch, i) })
}
