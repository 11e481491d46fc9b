package ps

import (
	"context"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// Restore implements checkpoint.Snapshotter. It reads only the segments that
// hold this server's keys, whatever number of servers saved them, into a second
// copy of the table. The dimension and the kinds of rule must be as saved; other
// settings may differ.
func (t *SparseTable) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	stored, err := OpenStored(src)
	if err != nil {
		return nil, err
	}
	if have, want := stored.describeShape(), t.config.describeShape(); have != want {
		return nil, incompatible.Errorf("stored as a %s, not a %s", have, want)
	}
	store := t.newStore()
	if err := (rowLoader{stored, t.place, t.convertMarks}).load(ctx, store); err != nil {
		store.Release()
		return nil, err
	}
	staged := &checkpoint.Staged{Discard: store.Release}
	if stored.LacksBase {
		staged.Apply = func() { t.overlayRows(store) }
	} else {
		marked, dates := t.markedKeys(store), stored.latestDates()
		staged.Apply = func() { t.replaceRows(store, marked, dates) }
	}
	return staged, nil
}

func (t *SparseTable) convertMarks(from *layer, records []float32) []float32 {
	if t.format.geo && from.Config.Trainers != t.config.Trainers {
		return t.markForAll(records, from.stride())
	}
	return records
}

// overlayRows copies staged rows over the table's, and releases them.
func (t *SparseTable) overlayRows(staged *rowstore.Store) {
	defer staged.Release()
	view := staged.Freeze()
	defer view.Close()
	t.cut.RLock()
	defer t.cut.RUnlock()
	buffer := view.Buffer()
	for shard := range rowstore.Shards {
		_ = view.Read(shard, buffer, func(records []float32) error { // fails only if this function does
			t.store.Load(records, t.place.Server)
			return nil
		})
	}
}
