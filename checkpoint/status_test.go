package checkpoint_test

import (
	"context"
	"fmt"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
)

func TestStatusFindsRootsAndTheirProblems(t *testing.T) {
	dir := t.TempDir()
	root := func(name string) fs.FS { return fs.Local(filepath.Join(dir, name)) }
	mustOpen(t, root("a/healthy"), checkpoint.Options{}).mustSave(t, 1, 2, 3)
	mustRollBack(t, root("a/healthy"), 2)
	mustOpen(t, root("b/broken"), checkpoint.Options{}).mustSave(t, 7)
	require.NoError(t, root("b/broken").Remove(t.Context(), "ckpt-00000001/counter/amount"))
	mustOpen(t, root("c"), checkpoint.Options{})
	mustOpen(t, root("locked/run"), checkpoint.Options{})
	require.NoError(t, fs.WriteFile(t.Context(), root("data"), "train.csv", []byte("1,2")))

	view := failWhen(fs.Local(dir), syscall.EACCES, func(call fstest.Call) bool { return call.Name == "locked" })
	runs, err := checkpoint.Store{FS: view}.Status(t.Context())
	require.NoError(t, err)
	require.Len(t, runs, 4)
	require.Equal(t, filepath.Join(dir, "a/healthy"), runs[0].Root)
	require.NoError(t, runs[0].Problem)
	require.EqualValues(t, 2, runs[0].Newest.Status.Step)
	require.Positive(t, runs[0].SaveTime)
	require.ErrorIs(t, runs[1].Problem, checkpoint.ErrCorrupt)
	require.Zero(t, runs[2].Newest.Number)
	require.ErrorIs(t, runs[3].Problem, syscall.EACCES)
}

// The time is virtual, so this counts the calls that wait for each other.
func TestStatusOfAThousandRootsOverlapsItsCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		one, all := memfs.NewBucket(), memfs.NewDisk()
		mustOpen(t, one, checkpoint.Options{}).mustSave(t, 1, 2, 3)
		for _, name := range allFiles(t, one, ".") {
			data, err := fs.ReadFile(t.Context(), one, name)
			require.NoError(t, err)
			for i := 0; i < 1000 && !strings.HasPrefix(name, ".ckpt"); i++ {
				require.NoError(t, fs.WriteFile(t.Context(), all, path.Join(fmt.Sprintf("team%d/run%d", i%10, i), name), data))
			}
		}
		distant := fstest.Intercept(all, func(_ context.Context, call fstest.Call) error {
			if call.Phase == fstest.Before {
				time.Sleep(20 * time.Millisecond)
			}
			return nil
		})
		start := time.Now()
		runs, err := checkpoint.Store{FS: distant}.Status(t.Context())
		require.NoError(t, err)
		require.Len(t, runs, 1000)
		require.EqualValues(t, 3, runs[999].Newest.Status.Step)
		t.Log(time.Since(start))
		require.Less(t, time.Since(start), 10*time.Second)
	})
}
