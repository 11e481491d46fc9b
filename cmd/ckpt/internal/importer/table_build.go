package importer

import (
	"context"
	"fmt"

	"github.com/dustin/go-humanize/english"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
)

// A builtTable is a whole table in memory, ready to be saved.
type builtTable struct {
	checkpoint.Snapshotter
	summary string
}

func buildDense(config ps.DenseConfig, scalars tableformat.Scalars, state []float32) (builtTable, error) {
	config = config.WithDefaults()
	if err := config.Validate(); err != nil {
		return builtTable{}, err
	}
	capture := func(context.Context) (*checkpoint.Snapshot, error) {
		return tableformat.DenseSnapshotOf(tableformat.Place{Servers: 1}, config, scalars, state)
	}
	summary := fmt.Sprintf("dense table of %s (%s)", english.Plural(config.Size, "element", ""), config.Optimizer)
	return builtTable{tableformat.Converted(capture), summary}, nil
}

// A sparseBuilder collects the whole rows of a sparse table. The caller fills record, and calls add.
type sparseBuilder struct {
	config ps.SparseConfig
	format *rowrule.Format
	store  *rowstore.Store
	record rowstore.Record
	added  int64
}

func newSparseBuilder(config ps.SparseConfig) (*sparseBuilder, error) {
	if err := config.Validate(); err != nil {
		return nil, err
	}
	format := config.RowFormat()
	record := make(rowstore.Record, rowstore.KeyWidth+format.RowWidth)
	return &sparseBuilder{config: config.WithDefaults(), format: format, store: rowstore.New(format.RowWidth, 1), record: record}, nil
}

// add replaces any earlier row of the record's key.
func (b *sparseBuilder) add() error {
	if err := b.format.CheckRows("rows", []uint64{b.record.Key()}, b.record.Row()); err != nil {
		return err
	}
	b.store.Load(b.record, 0)
	b.added++
	return nil
}

// finish also returns how many rows were replaced.
func (b *sparseBuilder) finish(dates tableformat.Dates) (_ builtTable, replaced int64) {
	capture := func(context.Context) (*checkpoint.Snapshot, error) {
		meta := tableformat.SparseMeta{RowWidth: b.format.RowWidth, Dates: dates}
		meta.Servers = 1
		view := b.store.Freeze()
		snapshot, err := meta.SnapshotOfView(b.config, view)
		if err != nil {
			view.Close()
			return nil, err
		}
		snapshot.Release = view.Close
		return snapshot, nil
	}
	rows, _ := b.store.Size()
	summary := fmt.Sprintf("sparse table of dim %d, %s", b.format.Dim, english.Plural(int(rows), "row", ""))
	return builtTable{tableformat.Converted(capture), summary}, b.added - rows
}
