package ps

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// An ExportKind says which rows an export for serving holds.
type ExportKind string

// The kinds of export. SparseConfig has their thresholds.
const (
	// BaseExport holds every row worth serving. Loading it replaces a table's rows.
	BaseExport ExportKind = "base"
	// DeltaExport holds those that have gained enough score since they were last
	// exported. Loading it overwrites these rows and keeps the others.
	DeltaExport ExportKind = "delta"
)

// An Export is a selection of a sparse table's rows, frozen for serving. Save it
// as a checkpoint part, under another root than the training checkpoints, and
// then call Commit; or else call Discard. A SparseTable loads what was saved.
type Export struct {
	table *SparseTable
	kind  ExportKind
	store *rowstore.Store
	day   *int

	mu     sync.Mutex
	view   *rowstore.View
	ended  bool
	saving int // snapshots that still read the view
}

// Export selects rows for serving. Pushes go on meanwhile. A table has at most
// one open export.
func (t *SparseTable) Export(kind ExportKind) (*Export, error) {
	if err := checkOneOf("export", kind, BaseExport, DeltaExport); err != nil {
		return nil, err
	}
	if t.format.geo {
		return nil, errors.New("export: a geo table has no scores to select rows by")
	}
	t.cut.Lock()
	if t.exporting {
		t.cut.Unlock()
		return nil, errors.New("export: the previous export is neither committed nor discarded")
	}
	t.exporting = true
	e := &Export{table: t, kind: kind, store: t.store, day: t.day, view: t.store.Freeze()}
	t.cut.Unlock()

	c := &t.config
	gain := c.DeltaThreshold
	if kind == BaseExport {
		gain = 0
	}
	e.view.Select(func(row []float32) bool {
		return t.format.score(row) >= c.BaseThreshold && row[RowDeltaScore] >= gain &&
			row[RowUnseenDays] <= float32(*c.DeltaKeepDays)
	})
	return e, nil
}

// Capture implements checkpoint.Snapshotter.
func (e *Export) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.ended {
		return nil, errors.New("the export is already committed or discarded")
	}
	snapshot, err := e.table.snapshotOfView(e.view, sparseMeta{Export: e.kind, Day: e.day})
	if err != nil {
		return nil, err
	}
	e.saving++
	snapshot.Release = func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.saving--
		e.closeIfUnused()
	}
	return snapshot, nil
}

// Restore implements checkpoint.Snapshotter, and always fails.
func (e *Export) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return nil, incompatible.Errorf("load an export into a SparseTable")
}

// Commit ends an export that was saved. It takes from each exported row's delta
// score what the export saw, so whatever was pushed since counts toward the next.
func (e *Export) Commit() { e.end(true) }

// Discard ends the export and changes no row. After Commit it does nothing.
func (e *Export) Discard() { e.end(false) }

func (e *Export) end(saved bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.ended {
		return
	}
	if saved {
		e.resetScores()
	}
	e.ended = true
	e.closeIfUnused()
	e.table.cut.Lock()
	defer e.table.cut.Unlock()
	e.table.exporting = false
}

func (e *Export) closeIfUnused() {
	if e.ended && e.saving == 0 {
		e.view.Close()
	}
}

func (e *Export) resetScores() {
	e.table.cut.RLock()
	defer e.table.cut.RUnlock()
	if e.table.store != e.store {
		return // the exported rows were cleared or replaced
	}
	var keys []uint64
	var scores []float32
	buffer := e.view.Buffer()
	for shard := range rowstore.Shards {
		_ = e.view.Read(shard, buffer, func(records []float32) error { // fails only if this function does
			keys, scores = keys[:0], scores[:0]
			for record := range slices.Chunk(rowstore.Record(records), rowstore.KeyWidth+e.table.format.RowWidth) {
				if score := record.Row()[RowDeltaScore]; score != 0 {
					keys, scores = append(keys, record.Key()), append(scores, score)
				}
			}
			// A row that was deleted and created again has less to give.
			e.store.Update(keys, func(i int, row []float32) { row[RowDeltaScore] = max(row[RowDeltaScore]-scores[i], 0) })
			return nil
		})
	}
}
