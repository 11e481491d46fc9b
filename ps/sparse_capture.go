package ps

import (
	"cmp"
	"context"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/internal/tableformat"
)

// A captureID identifies one call of Capture, and the Saver that made it.
type captureID struct{ id, writer string }

// Capture implements checkpoint.Snapshotter. It waits for the calls in progress
// and copies nothing: until the snapshot is released, a row is copied when it
// first changes. A table with a disk first writes its changed rows there instead.
// Pushes held in Sync mode are not part of it.
//
// An open snapshot takes 4 more bytes a row, and its copies do not count toward the budget. It
// is no delta after a load, Clear, a failed save or a save through another Saver, nor when
// deletions far outnumber rows or, with a disk, pass one for each 512 bytes of budget.
func (t *SparseTable) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	meta := tableformat.SparseMeta{ID: uuid.NewString()}
	var view rowstore.Frozen
	var waiting *checkpoint.Snapshot
	err := t.betweenCalls(func() (err error) {
		var isDelta bool
		view, isDelta, err = t.rows.Cut(req.Delta && req.Writer == t.previous.writer)
		if err != nil {
			return err
		}
		if isDelta {
			meta.Parent = t.previous.id
		}
		meta.Dates, t.previous = t.dates, captureID{meta.ID, req.Writer}
		waiting, err = t.captureWaiting(ctx, req, &meta)
		if err != nil {
			t.previous = captureID{writer: meta.ID} // no Saver has that name, so the next is full
			view.Close()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	release := func() {
		view.Close()
		waiting.Release()
	}
	snapshot, err := t.snapshotOfView(view, meta)
	if err != nil {
		release()
		return nil, err
	}
	snapshot.Shards = t.place.asShard(req.Rank)
	snapshot.Files, snapshot.Release = append(snapshot.Files, waiting.Files...), release
	return snapshot, nil
}

func (t *SparseTable) snapshotOfView(view rowstore.Frozen, meta tableformat.SparseMeta) (*checkpoint.Snapshot, error) {
	meta.Place, meta.RowWidth, meta.Weights = tableformat.Place(t.place), t.format.RowWidth, cmp.Or(t.format.WeightState, t.format.Dim)
	return meta.SnapshotOfView(t.config, view)
}
