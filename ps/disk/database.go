package disk

import (
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ckpt/ckpt/ps/internal/tiered"
)

// A database implements tiered.Cold. Each write adds a run to the shards that it touches, and
// runs are merged in the background. All but the records themselves is in memory.
type database struct {
	dir          *os.File
	space        space
	setGeometry  sync.Once // by the first value
	filterBudget int64
	lastRun      atomic.Uint32
	isClosed     atomic.Bool

	mu           sync.Mutex
	current      *version
	snapshots    int
	isCompacting bool
	compacted    sync.Cond
}

func newDatabase(folder Folder, dir *os.File, rows file, cacheBytes int64) *database {
	d := &database{dir: dir, space: space{file: rows, folder: folder}, filterBudget: max(cacheBytes, 1<<20), current: new(version)}
	d.current.users.Store(1)
	d.compacted.L = &d.mu
	return d
}

// borrow returns the current version, which the caller closes.
func (d *database) borrow() *version {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.current.users.Add(1)
	return d.current
}

func (d *database) Get(positions []uint64, fn func(i int, value []byte) error) error {
	v := d.borrow()
	defer v.Close()
	return v.Get(positions, fn)
}

func (d *database) Scan(shard int, fn func(position uint64, value []byte) error) error {
	v := d.borrow()
	defer v.Close()
	return v.Scan(shard, fn)
}

type snapshot struct {
	*version
	of *database
}

func (d *database) Snapshot() tiered.Reader {
	d.mu.Lock()
	d.snapshots++
	d.mu.Unlock()
	return snapshot{d.borrow(), d}
}

func (s snapshot) Close() {
	s.version.Close()
	s.of.mu.Lock()
	defer s.of.mu.Unlock()
	s.of.snapshots--
	s.of.startCompacting()
}

func (d *database) Write(fill func(tiered.Put) error) error {
	d.awaitCompactions()
	var written []*run
	var w *runWriter
	expected := 0 // shards are about equally large
	finish := func() error {
		r, err := w.finish()
		w = nil
		if err == nil {
			written, expected = append(written, r), r.records+r.records/32
		}
		return err
	}
	err := fill(func(position uint64, value []byte) error {
		if w != nil && tiered.ShardAt(position) != tiered.ShardAt(w.last) {
			if err := finish(); err != nil {
				return err
			}
		}
		if w == nil {
			d.setGeometry.Do(func() { d.space.geometry = geometryOf(len(value)) })
			w = newRunWriter(&d.space, d.lastRun.Add(1), expected)
		}
		return w.add(position, value)
	})
	if w != nil && err != nil {
		w.abandon()
	} else if w != nil {
		err = finish()
	}
	if err == nil {
		d.install(written, nil)
	}
	for _, r := range written {
		r.release()
	}
	return err
}

// install adds each run to its shard, in the place of those that it has merged or else as the newest.
func (d *database) install(runs, merged []*run) {
	d.mu.Lock()
	defer d.mu.Unlock()
	old, shards := d.current, d.current.shards
	for _, r := range runs {
		shard := &shards[tiered.ShardAt(r.last)]
		at := len(*shard)
		if len(merged) > 0 {
			at = slices.Index(*shard, merged[0])
		}
		*shard = slices.Replace(slices.Clone(*shard), at, at+len(merged), r)
	}
	d.current = newVersion(shards)
	old.Close()
	d.current.trimFilters(d.filterBudget)
	d.compacted.Broadcast()
	d.startCompacting()
}

func (d *database) Close() {
	d.isClosed.Store(true)
	d.mu.Lock()
	defer d.mu.Unlock()
	for d.isCompacting {
		d.compacted.Wait()
	}
	d.space.file.Close()
	removeSubfolder(d.dir)
}
