package ps

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// A captureID identifies one call of Capture, and the Saver that made it.
type captureID struct{ id, writer string }

// Capture implements checkpoint.Snapshotter. It waits for the calls in progress
// and copies nothing: until the snapshot is released, a row is copied when it
// first changes. A table with a disk first writes its changed rows there instead.
// Pushes held in Sync mode are not part of it.
func (t *SparseTable) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	meta := sparseMeta{ID: uuid.NewString()}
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
		meta.Day, meta.EndedDay, t.previous = t.day, t.endedDay, captureID{meta.ID, req.Writer}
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
	snapshot.Files, snapshot.Release = append(snapshot.Files, waiting.Files...), release
	return snapshot, nil
}

// snapshotOfView completes meta, and describes the files of a view.
func (t *SparseTable) snapshotOfView(view rowstore.Frozen, meta sparseMeta) (*checkpoint.Snapshot, error) {
	meta.Place, meta.Config, meta.Rows = t.place, t.config, view.Total()
	for shard := range rowstore.Shards {
		meta.Records = append(meta.Records, view.Len(shard))
		if meta.Parent != "" {
			meta.Deleted = append(meta.Deleted, int64(len(view.Deleted(shard))))
		}
	}
	if meta.Parent == "" {
		meta.Rows = sum(meta.Records)
	}
	snapshot, err := meta.snapshot(func(ctx context.Context, w io.Writer, from, to int) error {
		return writeRecords(ctx, w, view, &meta, from, to)
	})
	if deleted := sum(meta.Deleted); deleted > 0 && err == nil {
		snapshot.Files = append(snapshot.Files, checkpoint.File{
			Name:     deletedFile,
			SizeHint: deleted * keyBytes,
			Write:    func(_ context.Context, w io.Writer) error { return writeDeleted(w, view) },
		})
	}
	return snapshot, err
}

// snapshot completes m, and deals its segments into files of rows.
func (m *sparseMeta) snapshot(writeSegments func(ctx context.Context, w io.Writer, from, to int) error) (*checkpoint.Snapshot, error) {
	m.Version, m.RowWidth = formatVersion, m.Config.Layout().RowWidth
	// Files are written side by side, and one stream to a remote store is slow.
	const fileBytes = 64 << 20
	for m.Files = 1; m.Files < rowstore.Shards && sum(m.Records)*m.recordBytes() > int64(m.Files)*fileBytes; {
		m.Files *= 2
	}
	encoded, err := json.Marshal(m)
	if err != nil {
		return nil, fmt.Errorf("describe sparse table: %w", err)
	}
	snapshot := &checkpoint.Snapshot{Kind: SparseKind, Meta: encoded, Delta: m.Parent != ""}
	for i := range m.Files {
		from, to := m.segmentsOf(i)
		snapshot.Files = append(snapshot.Files, checkpoint.File{
			Name:     rowsFile(i),
			SizeHint: sum(m.Records[from:to]) * m.recordBytes(),
			Write:    func(ctx context.Context, w io.Writer) error { return writeSegments(ctx, w, from, to) },
		})
	}
	return snapshot, nil
}

func writeRecords(ctx context.Context, w io.Writer, view rowstore.Frozen, meta *sparseMeta, from, to int) error {
	buffer := view.Buffer()
	for shard := from; shard < to; shard++ {
		err := view.Read(shard, buffer, func(records []float32) error {
			if meta.Export == BaseExport {
				for record := range slices.Chunk(rowstore.Record(records), meta.stride()) {
					record.Row()[RowDeltaScore] = 0
				}
			}
			if _, err := w.Write(mem.Bytes(records)); err != nil {
				return err
			}
			return ctx.Err()
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func writeDeleted(w io.Writer, view rowstore.Frozen) error {
	for shard := range rowstore.Shards {
		if _, err := w.Write(mem.Bytes(view.Deleted(shard))); err != nil {
			return err
		}
	}
	return nil
}
