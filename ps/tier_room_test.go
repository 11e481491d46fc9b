package ps_test

import (
	"math/rand/v2"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/disk"
	"github.com/ckpt/ckpt/ps/internal/tiered"
)

// A smallDisk has room for so many copies of a table, and for any number of copies of the
// counts for admission, which come with a smaller cache.
type smallDisk struct {
	disk.Folder
	room atomic.Int64
}

func (d *smallDisk) Open(cacheBytes int64) (tiered.Cold, error) {
	if cacheBytes < 1<<10 {
		return d.Folder.Open(cacheBytes)
	}
	if d.room.Load() == 0 {
		return nil, ps.ErrFull
	}
	d.room.Add(-1)
	cold, err := d.Folder.Open(cacheBytes)
	return copyOnDisk{cold, d}, err
}

type copyOnDisk struct {
	tiered.Cold
	disk *smallDisk
}

func (c copyOnDisk) Close() {
	c.Cold.Close()
	c.disk.room.Add(1)
}

func newTableWithRoomFor(t *testing.T, copies int64, config ps.SparseConfig) *ps.SparseTable {
	small := &smallDisk{Folder: disk.Folder(t.TempDir())}
	small.room.Store(copies)
	config.Memory, config.Disk = 16<<10, small
	table := newSparse(t, config)
	t.Cleanup(table.Close)
	return table
}

// showOnce pushes one show for each key, to a table of dim 1.
func showOnce(table *ps.SparseTable, keys ...uint64) error {
	return table.Push(0, keys, repeat(len(keys), 0, 1, 0, 0, 0))
}

func TestARollbackNeedsNoRoomForASecondCopyOnDisk(t *testing.T) {
	table, r := newTableWithRoomFor(t, 1, ps.SparseConfig{Dim: 1}), newRoot(t)
	servers{table}.train(t, 0, firstKeys(500)...)
	want := scan(t, table)
	src := r.save(t, partsOf(table))
	servers{table}.train(t, 1, firstKeys(600)...)
	_, err := r.saver.LoadCheckpoint(ctx, partsOf(table)...)
	require.NoError(t, err)
	requireSameRows(t, want, scan(t, table))

	staged, err := newTableWithRoomFor(t, 0, ps.SparseConfig{Dim: 1}).Restore(ctx, src)
	require.ErrorIs(t, err, ps.ErrFull)
	require.Nil(t, staged)
}

func TestAFailedShrinkKeepsTheCountsForAdmission(t *testing.T) {
	table := newTableWithRoomFor(t, 1, ps.SparseConfig{Dim: 1, AdmitAfter: 2})
	require.NoError(t, showOnce(table, 1, 1, 2))
	_, err := table.TryShrink()
	require.ErrorIs(t, err, ps.ErrFull)
	require.NoError(t, showOnce(table, 2))
	require.ElementsMatch(t, []uint64{1, 2}, keysOf(scan(t, table)))
}

// This budget holds 48 rows of dim 1, and 36 counts.
const admissionBudget = 4 << 10

func TestKeysThatOnlyWaitNeedNoRoomForARow(t *testing.T) {
	for _, mode := range []ps.Mode{ps.Async, ps.Sync} {
		table := newSparse(t, ps.SparseConfig{Dim: 1, Mode: mode, AdmitAfter: 3, Memory: admissionBudget})
		fetch(t, table, firstKeys(47)...)
		require.NoError(t, showOnce(table, 1, 100, 101, 102), mode)
		require.NoError(t, showOnce(table, 100, 100, 101))
		require.ErrorIs(t, showOnce(table, 101), ps.ErrFull)
		require.NoError(t, showOnce(table, 100, 102))
		table.Step()
		require.Len(t, scan(t, table), 48)
		require.ErrorContains(t, showOnce(table, firstKeys(300)[200:]...), "wait for admission")
	}
}

func TestARefusedPushIsAsIfItWasNeverSent(t *testing.T) {
	for seed := range uint64(20) {
		config := ps.SparseConfig{Dim: 8, Mode: []ps.Mode{ps.Async, ps.Sync}[seed%2], AdmitAfter: 4, DecayRate: 0.5, DeleteThreshold: 0.3}
		want := newSparse(t, config)
		config.Memory = admissionBudget
		got, random := newSparse(t, config), rand.New(rand.NewPCG(seed, 0))
		for round := range 200 {
			keys := series(5, func(int) uint64 { return random.Uint64N(36) })
			gradients, trainer := gradientsFor(got.Layout(), round, keys), random.IntN(2)
			for i := range keys {
				gradients[i*got.Layout().PushWidth+ps.PushShow] *= random.Float32() + 0.5
			}
			if err := got.Push(trainer, keys, gradients); err != nil {
				require.ErrorIs(t, err, ps.ErrFull)
			} else {
				require.NoError(t, want.Push(trainer, keys, gradients))
			}
			if random.IntN(60) == 0 {
				require.Equal(t, want.Shrink(), got.Shrink())
			}
			if random.IntN(4) == 0 {
				want.Step()
				got.Step()
			}
		}
		requireSameRows(t, scan(t, want), scan(t, got))
	}
}

func TestHeldPushesKeepTheirRoomAcrossAShrink(t *testing.T) {
	table := newSparse(t, ps.SparseConfig{Dim: 1, Mode: ps.Sync, AdmitAfter: 2, Memory: admissionBudget, DeleteThreshold: 1000})
	fetch(t, table, firstKeys(30)...)
	require.NoError(t, showOnce(table, firstKeys(30)...))
	require.EqualValues(t, 30, table.Shrink())
	require.ErrorIs(t, showOnce(table, firstKeys(60)[30:]...), ps.ErrFull)
	table.Step()
	require.Empty(t, scan(t, table))
}

func TestAShrinkThatLeavesNoRoomForHeldPushesIsRefused(t *testing.T) {
	table := newSparse(t, ps.SparseConfig{Dim: 1, Mode: ps.Sync, AdmitAfter: 2, Memory: admissionBudget, DeleteThreshold: 1000})
	fetch(t, table, firstKeys(37)...)
	require.NoError(t, showOnce(table, firstKeys(37)...))
	_, err := table.TryShrink()
	require.ErrorIs(t, err, ps.ErrFull)
	table.Step()
	require.EqualValues(t, 1, pull(t, table, 36)[0])
	require.EqualValues(t, 37, table.Shrink())
}

func TestEveryCallThatAFullDiskRefusesIsCounted(t *testing.T) {
	table := newTableWithRoomFor(t, 0, ps.SparseConfig{Dim: 1})
	require.NoError(t, showOnce(table, firstKeys(500)...))
	_, captureErr := table.Capture(ctx, checkpoint.CaptureRequest{})
	_, exportErr := table.Export(ps.BaseExport)
	errs := []error{captureErr, exportErr, showOnce(table, 1000), table.Prefetch([]uint64{1000}), table.TryAge(1), table.Scan(nil)}
	for _, err := range errs {
		require.ErrorIs(t, err, ps.ErrFull)
	}
	require.EqualValues(t, len(errs), table.Stats().Refused)
}

func TestCountsThatDoNotFitAreRefusedBeforeALoadInPlace(t *testing.T) {
	large := newSparse(t, ps.SparseConfig{Dim: 1, AdmitAfter: 2})
	require.NoError(t, showOnce(large, firstKeys(100)...))
	table := newSparse(t, ps.SparseConfig{Dim: 1, AdmitAfter: 2, Memory: admissionBudget})
	fetch(t, table, 7)
	_, err := table.InPlace().Restore(ctx, saved(t, large))
	require.ErrorIs(t, err, ps.ErrFull)
}
