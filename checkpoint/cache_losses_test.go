package checkpoint_test

import (
	"context"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
)

func TestSavesQueuedOnADamagedBaseAreNotAllLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket := memfs.NewBucket()
		slow := fstest.Intercept(bucket, func(_ context.Context, call fstest.Call) error {
			if writesData(call) {
				time.Sleep(time.Second)
			}
			return nil
		})
		options := checkpoint.Options{CacheDir: t.TempDir(), CacheSize: 8, Deltas: true}
		j := startRanks(t, options, slow)
		j.mustStore(t, 1)
		require.NoError(t, bucket.Remove(t.Context(), "ckpt-00000001/counter/amount"))
		j.mustSave(t, 2, 3, 4, 5, 6, 7)
		require.NoError(t, j.flush(t.Context()))
	})
}

func TestFirstReleasesCacheThatCannotBeRecoveredIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket, root := memfs.NewBucket(), fs.Local("testdata/cache-d196374/root")
		for _, name := range allFiles(t, root, ".") {
			data, err := fs.ReadFile(t.Context(), root, name)
			require.NoError(t, err)
			require.NoError(t, fs.WriteFile(t.Context(), bucket, name, data))
		}
		var log logbook
		options := checkpoint.Options{CacheDir: t.TempDir(), Logger: log.logger()}
		require.NoError(t, os.CopyFS(options.CacheDir, os.DirFS("testdata/cache-d196374/cache")))
		startRanks(t, options, bucket, bucket) // one rank saved them
		require.Contains(t, log.take(), "saved step 3")
	})
}

func TestSaveAcknowledgedAfterTheCheckpointsWereDeletedIsKept(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir()}
		view, unplugged := pluggable(fsys)
		j := startRanks(t, options, view)
		j.mustStore(t, 1)
		require.NoError(t, fsys.Remove(t.Context(), "ckpt-00000001"))
		unplugged.Store(true)
		j.mustSave(t, 2)
		j.kill()
		tr := startAlone(t, fsys, options)
		info, err := tr.LoadCheckpoint(t.Context(), tr.part())
		require.True(t, info.Status.Step == 2 || len(info.Skipped) > 0, "neither recovered nor reported: %v", err)
	})
}

func TestRootRestoredFromABackupOpensWithItsOldCache(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options, backup := checkpoint.Options{CacheDir: t.TempDir()}, memfs.NewBucket()
		for step := range int64(3) {
			j := startRanks(t, options, fsys)
			j.mustStore(t, step+1)
			j.kill()
			if step == 0 {
				require.NoError(t, fs.Copy(t.Context(), fsys, ".", backup, "root"))
			}
		}
		require.NoError(t, fsys.Remove(t.Context(), "."))
		for _, name := range []string{".ckpt", "ckpt-00000001"} {
			require.NoError(t, fs.Copy(t.Context(), backup, "root/"+name, fsys, name))
		}
		j := startRanks(t, options, fsys)
		j.mustLoad(t, 1, 0)
		j.mustStore(t, 20, 30)
		require.Equal(t, []int64{1, 20, 30}, loadableSteps(t, fsys))
	})
}
