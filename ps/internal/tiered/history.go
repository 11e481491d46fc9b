package tiered

import (
	"slices"

	"github.com/ckpt/ckpt/internal/rowstore"
)

// A history is what deltas need to know. Rows carry stamps from its clock, which ticks at
// every cut and export, so nothing in it grows with the table.
type history struct {
	clock                 uint32
	sinceCut, sinceExport tracker
	// A row is in the exports so far if it was exported at servedSince or later.
	servedSince uint32
	served      [rowstore.Shards]int64
}

// A tracker knows what has happened since a tick of the clock, unless since is 0.
type tracker struct {
	since uint32
	// maxListed bounds each list of each shard.
	maxListed int
	shards    [rowstore.Shards]shardChanges
}

type shardChanges struct {
	changed int64
	// positions lists the changed rows, unless there are too many. A scan is then as fast.
	positions []uint64
	deleted   []uint64
}

func newHistory(budget int64) history {
	stopped := tracker{maxListed: int(max(4096, budget/64/8/rowstore.Shards))}
	return history{clock: 1, servedSince: 1, sinceCut: stopped, sinceExport: stopped}
}

// restart returns what t has recorded so far.
func (h *history) restart(t *tracker) *tracker {
	recorded := *t
	h.clock++
	*t = tracker{since: h.clock, maxListed: t.maxListed}
	return &recorded
}

// noteChange stamps a dirty row. It may be repeated.
func (h *history) noteChange(st *state, position uint64) {
	if !st.has(isChanged) {
		return
	}
	if st.changedAt < h.sinceCut.since {
		h.sinceCut.addChange(position)
	}
	st.changedAt = h.clock
	if !st.has(isTrained) {
		return
	}
	if st.trainedAt < h.sinceExport.since {
		h.sinceExport.addChange(position)
	}
	st.trainedAt = h.clock
}

func (t *tracker) isRunning() bool { return t.since != 0 }

func (t *tracker) covers(stamp uint32) bool { return t.isRunning() && stamp >= t.since }

func (t *tracker) stop() { *t = tracker{maxListed: t.maxListed} }

func (t *tracker) addChange(position uint64) {
	changes := &t.shards[ShardAt(position)]
	changes.changed++
	if changes.changed <= int64(t.maxListed) {
		changes.positions = append(changes.positions, position)
	} else {
		changes.positions = nil
	}
}

// forRecount returns a copy of h that has counted no row yet.
func (h history) forRecount() *history {
	h.served = [rowstore.Shards]int64{}
	for _, t := range []*tracker{&h.sinceCut, &h.sinceExport} {
		for i := range t.shards {
			t.shards[i] = shardChanges{deleted: slices.Clip(t.shards[i].deleted)}
		}
	}
	return &h
}

// recount adds a row by its stamps. It and noteDeletion touch only one shard's records.
func (h *history) recount(st *state, position uint64) {
	if h.sinceCut.covers(st.changedAt) {
		h.sinceCut.addChange(position)
	}
	if h.sinceExport.covers(st.trainedAt) {
		h.sinceExport.addChange(position)
	}
	if st.servedAt >= h.servedSince {
		h.served[ShardAt(position)]++
	}
}

func (h *history) noteDeletion(key uint64, shard int) {
	for _, t := range []*tracker{&h.sinceCut, &h.sinceExport} {
		if changes := &t.shards[shard]; t.isRunning() && len(changes.deleted) <= t.maxListed {
			changes.deleted = append(changes.deleted, key)
		}
	}
}

// endRecount stops a tracker that had no room for all deletions.
func (h *history) endRecount() {
	for _, t := range []*tracker{&h.sinceCut, &h.sinceExport} {
		if slices.ContainsFunc(t.shards[:], func(c shardChanges) bool { return len(c.deleted) > t.maxListed }) {
			t.stop()
		}
	}
}
