package disk

import (
	"errors"
	"slices"

	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/ps/internal/tiered"
)

const (
	// A lookup or a scan may have to look into every run of a shard, so writers wait while one has more than maxRuns.
	maxRuns = 16
	// While a snapshot is open, merging would take its cores and free no room. It waits for a shard with crowdedRuns.
	crowdedRuns = 12
	// Merging fewer than minMerge runs would rewrite rows too often.
	minMerge = 3
)

// overdue returns the newest runs of a shard, from the oldest that is no larger than all after it.
// Merging those keeps the runs few, and what they hold out of date about as small as what is current.
func overdue(runs []*run) []*run {
	from, newer := len(runs), 0
	for i, r := range slices.Backward(runs) {
		if r.records <= newer {
			from = i
		}
		newer += r.records
	}
	if len(runs) >= crowdedRuns {
		from = min(from, len(runs)-minMerge)
	}
	if len(runs)-from < minMerge {
		return nil
	}
	return runs[from:]
}

// A shardSet says of each shard whether it is a member.
type shardSet [rowstore.Shards]bool

// nextMerge picks the shard with the most runs, apart from those that have failed. The caller holds mu.
func (d *database) nextMerge(failed shardSet) (chosen []*run) {
	most := 0
	if d.snapshots > 0 {
		most = crowdedRuns - 1
	}
	for shard, runs := range d.current.shards {
		if due := overdue(runs); due != nil && len(runs) > most && !failed[shard] {
			chosen, most = due, len(runs)
		}
	}
	return chosen
}

// startCompacting needs mu.
func (d *database) startCompacting() {
	if !d.isCompacting && !d.isClosed.Load() && d.nextMerge(shardSet{}) != nil {
		d.isCompacting = true
		go d.compact()
	}
}

// compact passes over a shard whose merge fails, which has changed nothing. The next write has it
// try again, and whoever needs the same pages or the same room gets the error.
func (d *database) compact() {
	d.mu.Lock()
	defer d.mu.Unlock()
	var failed shardSet
	for runs := d.nextMerge(failed); runs != nil && !d.isClosed.Load(); runs = d.nextMerge(failed) {
		d.mu.Unlock() // the runs stay, since only this takes any away
		failed[tiered.ShardAt(runs[0].last)] = d.mergeIntoOne(runs) != nil
		d.mu.Lock()
	}
	d.isCompacting = false
	d.compacted.Broadcast()
}

var errClosed = errors.New("the rows are closed")

func (d *database) mergeIntoOne(runs []*run) error {
	records := 0
	for _, r := range runs {
		records += r.records
	}
	w := newRunWriter(&d.space, d.lastRun.Add(1), records)
	err := merge(runs, func(position uint64, value []byte) error {
		if d.isClosed.Load() {
			return errClosed
		}
		return w.add(position, value)
	})
	if err != nil {
		w.abandon()
		return err
	}
	merged, err := w.finish()
	if err == nil {
		d.install([]*run{merged}, runs)
		merged.release()
	}
	return err
}

func (d *database) awaitCompactions() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for d.isCompacting && slices.ContainsFunc(d.current.shards[:], func(runs []*run) bool { return len(runs) > maxRuns }) {
		d.compacted.Wait()
	}
}
