package tableformat

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/finite"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
)

// A Converted is a table that a tool saves without ever training it.
type Converted func(context.Context) (*checkpoint.Snapshot, error)

// Capture implements checkpoint.Snapshotter.
func (c Converted) Capture(ctx context.Context, _ checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	return c(ctx)
}

// Restore refuses every load.
func (Converted) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return nil, incompatible.Errorf("load a converted table into a DenseTable or a SparseTable")
}

// Snapshot completes m with the table's settings, and deals its segments into files of rows.
func (m *SparseMeta) Snapshot(config any, writeSegments func(ctx context.Context, w io.Writer, from, to int) error) (*checkpoint.Snapshot, error) {
	m.Version = formatVersion
	// Files are written side by side, and one stream to a remote store is slow.
	const fileBytes = 64 << 20
	for m.Files = 1; m.Files < rowstore.Shards && Sum(m.Records)*m.RecordBytes() > int64(m.Files)*fileBytes; {
		m.Files *= 2
	}
	var configErr error
	m.Config, configErr = json.Marshal(config)
	encoded, err := json.Marshal(m)
	if err := errors.Join(configErr, err); err != nil {
		return nil, fmt.Errorf("describe sparse table: %w", err)
	}
	snapshot := &checkpoint.Snapshot{Kind: SparseKind, Meta: encoded, Delta: m.Parent != ""}
	for i := range m.Files {
		from, to := m.segmentsOf(i)
		snapshot.Files = append(snapshot.Files, checkpoint.File{
			Name:     rowsFile(i),
			SizeHint: Sum(m.Records[from:to]) * m.RecordBytes(),
			Write:    func(ctx context.Context, w io.Writer) error { return writeSegments(ctx, w, from, to) },
			Scan: func() health.Scanner {
				return finite.Records("rows", finite.RecordLayout{Key: rowstore.KeyWidth, Weights: m.Weights, Total: m.Stride()})
			},
		})
	}
	return snapshot, nil
}

// SnapshotOfView is Snapshot for the rows and deleted keys of a view, which it also counts.
func (m *SparseMeta) SnapshotOfView(config any, view rowstore.Frozen) (*checkpoint.Snapshot, error) {
	m.Rows = view.Total()
	for shard := range rowstore.Shards {
		m.Records = append(m.Records, view.Len(shard))
		if m.Parent != "" {
			m.Deleted = append(m.Deleted, int64(len(view.Deleted(shard))))
		}
	}
	if m.Parent == "" {
		m.Rows = Sum(m.Records)
	}
	snapshot, err := m.Snapshot(config, func(ctx context.Context, w io.Writer, from, to int) error {
		return writeRecords(ctx, w, view, m, from, to)
	})
	if deleted := Sum(m.Deleted); deleted > 0 && err == nil {
		snapshot.Files = append(snapshot.Files, checkpoint.File{
			Name:     deletedFile,
			SizeHint: deleted * keyBytes,
			Write:    func(_ context.Context, w io.Writer) error { return writeDeleted(w, view) },
		})
	}
	return snapshot, err
}

func writeRecords(ctx context.Context, w io.Writer, view rowstore.Frozen, meta *SparseMeta, from, to int) error {
	buffer := view.Buffer()
	for shard := from; shard < to; shard++ {
		err := view.Read(shard, buffer, func(records []float32) error {
			if meta.Export == "base" {
				for record := range slices.Chunk(rowstore.Record(records), meta.Stride()) {
					record.Row()[rowrule.DeltaScore] = 0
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
