package server_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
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
