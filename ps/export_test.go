package ps_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

var exportConfig = ps.SparseConfig{Dim: 1, BaseThreshold: 3, DeltaThreshold: 2, DeltaKeepDays: new(5)}

// click raises the score of each key by one.
func click(t *testing.T, table *ps.SparseTable, keys ...uint64) {
	require.NoError(t, table.Push(0, keys, repeat(len(keys), 0, 1, 1, 0.5, 0.5)))
}

func TestExportsSelectRowsAndBuildAServingTable(t *testing.T) {
	table, serving := newSparse(t, exportConfig), newSparse(t, exportConfig)
	click(t, table, 9, 9, 9)
	table.Age(6)
	click(t, table, 1, 1, 1, 2, 2, 2, 3, 3)
	click(t, serving, 100)

	base := exported(t, table, ps.BaseExport)
	require.Contains(t, openStored(t, base).String(), "base export of a sparse table")
	restore(t, serving, base)
	require.ElementsMatch(t, []uint64{1, 2}, keysOf(scan(t, serving)))
	require.Equal(t, fetch(t, table, 1, 2), fetch(t, serving, 1, 2))
	require.Zero(t, fetch(t, table, 1)[rowrule.DeltaScore])

	unchanged := pull(t, table, 2)
	click(t, table, 1, 1, 2, 3)
	delta := exported(t, table, ps.DeltaExport)
	require.ElementsMatch(t, []uint64{1, 3}, keysOf(storedRows(t, delta)))
	restore(t, serving, delta)
	require.Equal(t, pull(t, table, 1, 3), pull(t, serving, 1, 3))
	require.Equal(t, unchanged, pull(t, serving, 2))

	require.Empty(t, storedRows(t, exported(t, table, ps.DeltaExport)))
}

func TestExportLosesNoScore(t *testing.T) {
	table, r := newSparse(t, exportConfig), newRoot(t)
	score := func() float32 { return fetch(t, table, 1)[rowrule.DeltaScore] }
	click(t, table, 1, 1, 1)
	r.save(t, partsOf(table))

	failed, err := table.Export(ps.DeltaExport)
	require.NoError(t, err)
	_, err = table.Export(ps.BaseExport)
	require.ErrorContains(t, err, "previous export")
	failed.Discard()
	failed.Commit()
	require.EqualValues(t, 3, score())
	_, err = failed.Capture(ctx, checkpoint.CaptureRequest{})
	require.Error(t, err)

	click(t, table, 2)
	export, err := table.Export(ps.DeltaExport)
	require.NoError(t, err)
	click(t, table, 1)
	snapshot, err := export.Capture(ctx, checkpoint.CaptureRequest{})
	require.NoError(t, err)
	want := contents(t, snapshot)
	export.Commit()
	export.Discard()
	require.EqualValues(t, 1, score())
	require.Equal(t, want, contents(t, snapshot))
	snapshot.Release()

	requireSameRows(t, scan(t, table), storedRows(t, r.save(t, partsOf(table))))
}

func TestExportOfReplacedRowsResetsNothing(t *testing.T) {
	table := newSparse(t, exportConfig)
	click(t, table, 1, 1, 1)
	export, err := table.Export(ps.BaseExport)
	require.NoError(t, err)
	table.Clear()
	click(t, table, 1)
	export.Commit()
	require.EqualValues(t, 1, fetch(t, table, 1)[rowrule.DeltaScore])
}
