package main

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// The example checks the replica's rows by itself.
func requireThreeDays(t *testing.T, data string) {
	root := t.TempDir()
	require.NoError(t, run(t.Context(), root, data))
	c, err := checkpoint.Store{FS: fs.Local(root)}.Inspect(t.Context(), checkpoint.Newest)
	require.NoError(t, err)
	require.EqualValues(t, 2, c.Info.Status.Epoch)
	require.Subset(t, c.Parts(), tableNames)
	require.ErrorContains(t, run(t.Context(), root, data), "not a new root")
}

func TestThreeDays(t *testing.T) { requireThreeDays(t, "") }

func TestThreeDaysOfCriteo(t *testing.T) {
	requireThreeDays(t, filepath.Join(testenv.Need(t, "CKPT_TEST_DATA"), "criteo", "criteo_10k.tsv"))
}
