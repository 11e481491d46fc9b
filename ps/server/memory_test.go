package server_test

import (
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/disk"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/ps/internal/tiered"
	"github.com/ckpt/ckpt/ps/server"
	"github.com/ckpt/ckpt/trainstatus"
)

func TestServerLoadsInPlaceWhenMemoryIsShort(t *testing.T) {
	require.Positive(t, server.SetFreeMemory(t, 0))

	ctx, root := t.Context(), t.TempDir()
	s, err := server.Open(ctx, fs.Local(root), server.Options{Sparse: map[string]ps.SparseConfig{"rows": {Dim: 1, Mode: ps.Geo}}})
	require.NoError(t, err)
	defer s.Close()
	c, err := client.InProcess(ctx, s, client.Options{})
	require.NoError(t, err)
	defer c.Close()
	table, err := c.Sparse("rows")
	require.NoError(t, err)
	for step := range int64(2) {
		require.NoError(t, table.Push(ctx, []uint64{7}, []float32{1}))
		_, err = c.Save(ctx, trainstatus.Status{Step: step})
		require.NoError(t, err)
	}
	_, err = c.Load(ctx)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(root, "ckpt-00000001/rows/rows-00"), make([]byte, 12), 0o600))

	_, err = c.LoadNumber(ctx, 1)
	require.ErrorIs(t, err, checkpoint.ErrCorrupt)
	stats, err := c.Stats(ctx)
	require.NoError(t, err)
	require.Zero(t, stats["rows"].Rows, "the old rows were freed first")
	_, err = c.Load(ctx)
	require.NoError(t, err)
	value := []float32{0}
	require.NoError(t, table.Pull(ctx, []uint64{7}, value))
	require.Equal(t, []float32{2}, value)
}

// A fillingFolder has no room for one of the next copies of a table.
type fillingFolder struct {
	disk.Folder
	isFull atomic.Bool
}

func (f *fillingFolder) Open(cacheBytes int64) (tiered.Cold, error) {
	wasFull := f.isFull.Swap(false)
	if wasFull {
		return nil, ps.ErrFull
	}
	return f.Folder.Open(cacheBytes)
}

func TestADayThatDoesNotFitTheDiskIsNoInterruption(t *testing.T) {
	for _, servers := range []int{1, 2} {
		ctx, folder := t.Context(), &fillingFolder{Folder: disk.Folder(t.TempDir())}
		c := jobtest.Start(t, servers, server.Options{Sparse: map[string]ps.SparseConfig{"rows": {Memory: 1 << 20, Disk: folder}}}).Dial(0)
		jobtest.Load(t, c)
		table, err := c.Sparse("rows")
		require.NoError(t, err)
		folder.isFull.Store(true)
		_, _, err = table.EndDay(ctx, time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC))
		require.ErrorContains(t, err, "the table is full")
		require.NotErrorIs(t, err, client.ErrInterrupted, "a trainer would roll back and repeat the day for ever")

		_, saveErr := c.Save(ctx, trainstatus.Status{})
		if servers == 1 {
			require.ErrorIs(t, err, ps.ErrFull)
			require.NoError(t, saveErr)
		} else {
			require.NotErrorIs(t, err, client.ErrRefused, "one server has ended the day")
			require.ErrorIs(t, saveErr, client.ErrInterrupted)
		}
	}
}

func TestASaveThatDoesNotFitTheDiskLosesNoTraining(t *testing.T) {
	for _, servers := range []int{1, 2} {
		ctx, folder := t.Context(), &fillingFolder{Folder: disk.Folder(t.TempDir())}
		config := ps.SparseConfig{Dim: 1, Mode: ps.Geo, Memory: 1 << 20, Disk: folder}
		c := jobtest.Start(t, servers, server.Options{Sparse: map[string]ps.SparseConfig{"rows": config}}).Dial(0)
		jobtest.Load(t, c)
		table, err := c.Sparse("rows")
		require.NoError(t, err)
		require.NoError(t, table.Push(ctx, []uint64{7}, []float32{1}))
		folder.isFull.Store(true)
		_, err = c.Save(ctx, trainstatus.Status{Step: 1})
		require.ErrorContains(t, err, `"rows": the table is full`)

		require.NoError(t, table.Push(ctx, []uint64{7}, []float32{1}), "%d servers", servers)
		_, err = c.Save(ctx, trainstatus.Status{Step: 2})
		require.NoError(t, err)
		jobtest.Load(t, c)
		value := []float32{0}
		require.NoError(t, table.Pull(ctx, []uint64{7}, value))
		require.Equal(t, []float32{2}, value)
	}
}
