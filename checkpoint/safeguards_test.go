package checkpoint_test

import (
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

func TestNothingBuildsOnASaveThatAnotherRankMayLack(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		view, unplugged := pluggable(fsys)
		j := startRanks(t, checkpoint.Options{CacheDir: t.TempDir(), Deltas: true}, fsys, view)
		j.mustStore(t, 1)
		unplugged.Store(true)
		_, err := j[1].SaveCheckpoint(t.Context(), trainstatus.Status{Step: 2}, scripted{err: errInjected}.part())
		require.ErrorIs(t, err, errInjected)
		j[0].mustSave(t, 2) // it cannot hear of that failure
		unplugged.Store(false)
		j.mustStore(t, 3)
		require.Equal(t, []int64{1, 3}, loadableSteps(t, fsys))
	})
}

func TestRestartIsToldOfASaveThatCouldNeverBeUploaded(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir(), CacheSize: 1}
		view, unplugged := pluggable(fsys)
		j := startRanks(t, options, view, view)
		j.mustStore(t, 1)
		unplugged.Store(true)
		j.mustSave(t, 2)
		synctest.Wait()
		require.NoError(t, os.Remove(cachedFiles(t, options.CacheDir, "rank-*/amount")[0]))
		unplugged.Store(false)
		require.ErrorIs(t, j.flush(t.Context()), checkpoint.ErrCorrupt)
		j[0].mustSave(t, 3) // which must not evict 2, as rank 1 never gets this far
		j.kill()
		startRanks(t, options, fsys, fsys).mustLoad(t, 1, 1)
	})
}

// The manifest of an earlier try may yet appear, and must then find its files.
func TestRetriedUploadLeavesFinishedFilesAlone(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		var isRetry atomic.Bool
		view := failWhen(fsys, errUnplugged, func(call fstest.Call) bool {
			if isRetry.Load() {
				return writesData(call)
			}
			return publishes(1, fstest.Before)(call)
		})
		j := startRanks(t, checkpoint.Options{CacheDir: t.TempDir()}, view)
		j.mustSave(t, 1)
		require.ErrorIs(t, j.flush(t.Context()), checkpoint.ErrUnknownOutcome)
		isRetry.Store(true)
		require.NoError(t, j.flush(t.Context()))
		require.EqualValues(t, 1, loadStep(t, fsys))
	})
}

func TestCacheOfTheFirstReleaseNeverOverridesTheStore(t *testing.T) {
	for _, isEmptied := range []bool{false, true} {
		bucket, root := memfs.NewBucket(), fs.Local("testdata/cache-d196374/root")
		if !isEmptied {
			for _, name := range allFiles(t, root, ".") {
				data, err := fs.ReadFile(t.Context(), root, name)
				require.NoError(t, err)
				require.NoError(t, fs.WriteFile(t.Context(), bucket, name, data))
			}
		}
		mustOpen(t, bucket, checkpoint.Options{}).mustSave(t, 50) // on another machine
		options := checkpoint.Options{CacheDir: t.TempDir()}
		require.NoError(t, os.CopyFS(options.CacheDir, os.DirFS("testdata/cache-d196374/cache")))
		startRanks(t, options, bucket).mustLoad(t, 50, 0)
	}
}

func TestFoldersOfASharedRootAreWritableByItsGroup(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o022))
	root := t.TempDir()
	require.NoError(t, os.Chmod(root, os.ModeSetgid|0o775))
	info, err := os.Stat(root)
	require.NoError(t, err)
	if info.Mode()&os.ModeSetgid == 0 {
		t.Skip("the temporary folder cannot be made setgid")
	}
	mustOpen(t, fs.Local(root), checkpoint.Options{}).mustSave(t, 1, 2)
	for _, dir := range []string{".ckpt", ".ckpt/claims", ".ckpt/claims/00000002"} {
		info, err := os.Stat(filepath.Join(root, dir))
		require.NoError(t, err)
		require.EqualValues(t, 0o775, info.Mode().Perm(), dir)
	}
}
