package ps

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/internal/tableformat"
)

// An ExportKind says which rows an export for serving holds.
type ExportKind string

// The kinds of export. SparseConfig has their thresholds.
const (
	// BaseExport holds every row worth serving.
	BaseExport ExportKind = "base"
	// DeltaExport holds those that have changed and gained enough score since they were
	// last exported, and the keys that were deleted. It builds on the table's previous
	// export, and loading it gives the whole table. It is saved as a base where it cannot
	// build on that: after a load, after a failure, and when the chain is full.
	// Saved to a root that does not hold the table, it has only the changed rows; see
	// [Stored.LacksBase].
	DeltaExport ExportKind = "delta"
)

// An Export is a selection of a sparse table's rows, frozen for serving. Save it
// as a checkpoint part, under another root than the training checkpoints, and
// then call Commit; or else call Discard. A SparseTable or a Follower loads what was saved.
type Export struct {
	table *SparseTable
	kind  ExportKind
	store rowstore.Rows
	day   *int
	// parent is the ID of the export that this one can build on, if any.
	parent string

	mu   sync.Mutex
	rows rowstore.Exported
	// selection and id are those of the latest Capture.
	selection rowstore.Selected
	id        string
	// isApart means that it is being saved to a root that does not hold the table.
	isApart bool
	ended   bool
	saving  int // snapshots that still read the rows
}

// Export freezes the rows for serving. Pushes go on meanwhile. A table has at most
// one open export.
func (t *SparseTable) Export(kind ExportKind) (*Export, error) {
	if err := checkOneOf("export", kind, BaseExport, DeltaExport); err != nil {
		return nil, err
	}
	if t.format.Geo {
		return nil, errors.New("export: a geo table has no scores to select rows by")
	}
	t.cut.Lock()
	defer t.cut.Unlock()
	if t.exporting {
		return nil, errors.New("export: the previous export is neither committed nor discarded")
	}
	if err := t.failed(); err != nil {
		return nil, err
	}
	rows, err := t.rows.Export()
	if err != nil {
		return nil, fmt.Errorf("export: %w", t.countRefusal(err))
	}
	e := &Export{table: t, kind: kind, store: t.rows, day: t.dates.Day, rows: rows}
	if kind == DeltaExport && e.rows.KnowsChanges() {
		e.parent = t.lastExport
	}
	t.exporting, t.lastExport = true, ""
	return e, nil
}

// Continues implements checkpoint.Continuer.
func (e *Export) Continues(previous json.RawMessage) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.isApart = previous == nil
	var meta tableformat.SparseMeta
	if json.Unmarshal(previous, &meta) != nil || ExportKind(meta.Export) == DeltaExport && meta.Parent == "" {
		return false
	}
	return e.parent != "" && meta.ID == e.parent
}

// selectRows takes the thresholds of kind.
func (e *Export) selectRows(kind ExportKind, onlyChanged bool) (rowstore.Selected, error) {
	c, gain := &e.table.config, e.table.config.DeltaThreshold
	if kind == BaseExport {
		gain = 0
	}
	return e.rows.Select(onlyChanged, func(row []float32) bool {
		return e.table.format.Score(row) >= c.BaseThreshold && row[rowrule.DeltaScore] >= gain &&
			row[rowrule.UnseenDays] <= float32(*c.DeltaKeepDays)
	})
}

// Capture implements checkpoint.Snapshotter.
func (e *Export) Capture(_ context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.ended {
		return nil, errors.New("the export is already committed or discarded")
	}
	kind, meta := BaseExport, tableformat.SparseMeta{Dates: tableformat.Dates{Day: e.day}, ID: uuid.NewString()}
	switch {
	case e.parent != "" && req.Delta:
		kind, meta.Parent = DeltaExport, e.parent
	case e.parent != "" && e.isApart:
		kind = DeltaExport
	}
	meta.Export = string(kind)
	selection, err := e.selectRows(kind, kind == DeltaExport)
	if err != nil {
		return nil, err
	}
	e.selection, e.id = selection, meta.ID
	snapshot, err := e.table.snapshotOfView(selection, meta)
	if err != nil {
		return nil, err
	}
	snapshot.Shards = e.table.place.asShard(req.Rank)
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
// score what the export saw, so whatever was pushed since counts toward the next. If the
// table's disk fails meanwhile, some rows keep their scores, and the next export is a base.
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
		err := e.resetScores()
		saved = err == nil
	}
	e.ended = true
	e.closeIfUnused()
	e.table.cut.Lock()
	defer e.table.cut.Unlock()
	e.table.exporting = false
	if saved {
		e.table.lastExport = e.id // rows that have replaced the exported ones know no changes
	}
}

func (e *Export) closeIfUnused() {
	if e.ended && e.saving == 0 {
		e.rows.Close()
	}
}

func (e *Export) resetScores() error {
	return e.table.use(func() (err error) {
		if e.table.rows != e.store {
			return nil // the exported rows were cleared or replaced
		}
		if e.id == "" {
			e.selection, err = e.selectRows(e.kind, false)
		}
		if err != nil {
			return err
		}
		defer e.table.changes.Add(1)
		return e.selection.Commit(rowrule.DeltaScore, e.saving == 0)
	})
}
