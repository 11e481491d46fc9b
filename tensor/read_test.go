package tensor_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

func TestReadBlocksOfSharedBytes(t *testing.T) {
	_, err := tensor.FromBytes(tensor.U8, make([]byte, 5), 2, 3)
	require.ErrorContains(t, err, "takes 6 bytes")
	saved, err := tensor.FromBytes(tensor.U8, []byte("abcdef"), 2, 3)
	require.NoError(t, err)
	var scope tensor.Scope
	require.NoError(t, scope.Add("w", saved))

	store := checkpoint.Store{FS: fs.Local(t.TempDir())}
	saver, err := checkpoint.Open(t.Context(), store.FS, checkpoint.Options{})
	require.NoError(t, err)
	defer saver.Close()
	_, err = saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "p", State: &scope})
	require.NoError(t, err)
	c, err := store.Inspect(t.Context(), checkpoint.Newest)
	require.NoError(t, err)
	catalog, err := tensor.Catalog(t.Context(), c.Source("p"))
	require.NoError(t, err)

	whole := tensor.Block{From: catalog[0], Data: make([]byte, 6)}
	column := tensor.Block{From: catalog[0], Offset: []int64{0, 1}, Shape: []int64{2, 1}, Data: make([]byte, 2)}
	require.NoError(t, tensor.Read(t.Context(), whole, column))
	require.Equal(t, "abcdef be", string(whole.Data)+" "+string(column.Data))

	column.Offset[1], whole.Data = 3, whole.Data[:5]
	require.ErrorContains(t, tensor.Read(t.Context(), column), "does not fit")
	require.ErrorContains(t, tensor.Read(t.Context(), whole), "takes 6 bytes")
}
