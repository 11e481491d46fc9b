package disk

import (
	"sync"
	"sync/atomic"

	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/ps/internal/tiered"
)

// A version is the runs of each shard at one moment, oldest first. It implements tiered.Reader,
// and keeps their extents from being used again until its last user closes it.
type version struct {
	shards [rowstore.Shards][]*run
	users  atomic.Int32
}

func newVersion(shards [rowstore.Shards][]*run) *version {
	v := &version{shards: shards}
	v.users.Store(1)
	v.eachRun(func(r *run) { r.users.Add(1) })
	return v
}

func (v *version) eachRun(fn func(*run)) {
	for _, runs := range v.shards {
		for _, r := range runs {
			fn(r)
		}
	}
}

func (v *version) Close() {
	usersLeft := v.users.Add(-1)
	if usersLeft == 0 {
		v.eachRun((*run).release)
	}
}

var pageReaders = sync.Pool{New: func() any { return new(pageReader) }}

func (v *version) Get(positions []uint64, fn func(i int, value []byte) error) error {
	reader := pageReaders.Get().(*pageReader)
	defer func() {
		reader.run = nil
		pageReaders.Put(reader)
	}()
	for i, position := range positions {
		runs := v.shards[tiered.ShardAt(position)]
		var value []byte
		var err error
		for age := 1; age <= len(runs) && value == nil && err == nil; age++ {
			value, err = reader.find(runs[len(runs)-age], position)
		}
		if value != nil {
			err = fn(i, value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (v *version) Scan(shard int, fn func(position uint64, value []byte) error) error {
	return merge(v.shards[shard], fn)
}

// trimFilters drops the filters of the largest runs until the rest fit. Those runs are the last
// that a lookup tries, so only keys that have no row cost a read more.
func (v *version) trimFilters(budget int64) {
	for {
		var largest *run
		var total int64
		v.eachRun(func(r *run) {
			total += r.filterBytes()
			if largest == nil || r.filterBytes() > largest.filterBytes() {
				largest = r
			}
		})
		if total <= budget {
			return
		}
		largest.filter.Store(nil)
	}
}
