package ps

import (
	"context"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/tableformat"
)

// Capture implements checkpoint.Snapshotter. It copies nothing: the first change
// before the snapshot is released does. The snapshot is never a delta, and
// pushes held in Sync mode are not part of it.
func (t *DenseTable) Capture(_ context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	state := t.state
	snapshot, err := tableformat.DenseSnapshotOf(tableformat.Place(t.place), t.config, t.scalars, state.values)
	if err != nil {
		return nil, err
	}
	snapshot.Shards = t.place.asShard(req.Rank)
	state.snapshots.Add(1)
	snapshot.Release = func() { state.snapshots.Add(-1) }
	return snapshot, nil
}

// Restore implements checkpoint.Snapshotter. It reads only this server's range,
// whatever number of servers saved the table. The size and the optimizer must be
// as saved; other settings may differ.
func (t *DenseTable) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	stored, err := OpenStored(src)
	if err != nil {
		return nil, err
	}
	if have, want := stored.describeShape(), t.config.describeShape(); have != want {
		return nil, incompatible.Errorf("stored as a %s, not a %s", have, want)
	}
	values := make([]float32, t.stateLen())
	for i, name := range t.config.Arrays() {
		if err := stored.ReadArray(ctx, name, t.start, nth(values, i, t.len)); err != nil {
			return nil, err
		}
	}
	// Servers in Async mode can be a few pushes apart. Follow the one that held
	// this range's first element.
	piece := stored.pieces[0]
	for _, p := range stored.pieces {
		if p.start <= t.start && t.start < p.end {
			piece = p
		}
	}
	return &checkpoint.Staged{Apply: func() { t.replaceState(values, piece.scalars) }}, nil
}

// Export returns a copy of the weights without the optimizer's state, to be saved beside
// the exports of sparse tables.
func (t *DenseTable) Export() *DenseTable {
	t.mu.RLock()
	defer t.mu.RUnlock()
	weights := &DenseTable{config: DenseConfig{Size: t.config.Size}.WithDefaults(), place: t.place, start: t.start, len: t.len, initialWeight: t.initialWeight}
	weights.replaceState(slices.Clone(t.state.values[:t.len]), tableformat.FreshScalars())
	return weights
}
