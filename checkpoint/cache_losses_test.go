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
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/trainstatus"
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

// The first release wrote testdata/cache-d196374. It saved steps 1 to 3 incrementally
// to a memory bucket, and was killed while it uploaded the second.
func leftByTheFirstRelease(t *testing.T) (fs.FS, checkpoint.Options) {
	return leftByRelease(t, "d196374")
}

// The second release wrote its folder in the same way, but in an outage that began after the first step.
func leftByRelease(t *testing.T, release string) (fs.FS, checkpoint.Options) {
	bucket, options := memfs.NewBucket(), checkpoint.Options{CacheDir: t.TempDir()}
	require.NoError(t, fs.Upload(t.Context(), "testdata/cache-"+release+"/root", bucket, "."))
	require.NoError(t, os.CopyFS(options.CacheDir, os.DirFS("testdata/cache-"+release+"/cache")))
	return bucket, options
}

func TestCachesOfEarlierReleasesAreRecovered(t *testing.T) {
	for _, test := range []struct{ release, spelling string }{{"d196374", "memory:"}, {"0860677", "memory:"}, {"0860677", "s3://other"}} {
		bucket, options := leftByRelease(t, test.release)
		require.NoError(t, startAlone(t, respell(bucket, test.spelling), options).Close())

		var step int64
		var frozen string
		_, err := checkpoint.Store{FS: bucket}.Load(t.Context(), checkpoint.Newest,
			checkpoint.Part{Name: "step", State: checkpoint.JSON(&step)}, checkpoint.Part{Name: "frozen", State: checkpoint.JSON(&frozen)})
		require.NoError(t, err)
		require.EqualValues(t, 3, step, test)
		require.Equal(t, "frozen", frozen)
	}
}

func TestFirstReleasesCacheThatCannotBeRecoveredIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log logbook
		bucket, options := leftByTheFirstRelease(t)
		options.Logger = log.logger()
		startRanks(t, options, bucket, bucket) // one rank saved them
		require.Contains(t, log.take(), "saved step 3")
	})
}

func TestCacheOfTheFirstReleaseNeverOverridesTheStore(t *testing.T) {
	for _, isEmptied := range []bool{false, true} {
		bucket, options := leftByTheFirstRelease(t)
		if isEmptied {
			wipeRoot(t, bucket)
		}
		mustOpen(t, bucket, checkpoint.Options{}).mustSave(t, 50) // on another machine
		startRanks(t, options, bucket).mustLoad(t, 50, 0)
	}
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

func TestLoadFromMemoryTellsOfANewerSaveThatTheCacheLost(t *testing.T) {
	for inMemory, lost := range map[int64]int{2: 1, 4: 0} {
		bucket := memfs.NewBucket()
		tr := startAlone(t, bucket, checkpoint.Options{CacheDir: t.TempDir(), MemoryDir: testenv.MemoryDir(t), Incremental: true, Keep: checkpoint.Policy{Last: 1}})
		tr.mustSave(t, 1)
		require.NoError(t, tr.Flush(t.Context()))
		rewrite(t, bucket, "ckpt-00000001/counter/sub/frozen", flip)
		for tr.value = 2; tr.value <= 4; tr.value++ {
			switch tr.value {
			case inMemory:
				_, err := tr.SaveToMemory(t.Context(), checkpoint.SaveRequest{Status: trainstatus.Status{Step: inMemory}, Parts: []checkpoint.Part{tr.part()}})
				require.NoError(t, err)
			case 3:
				tr.mustSave(t, 3)
				require.ErrorIs(t, tr.Flush(t.Context()), checkpoint.ErrCorrupt)
			}
		}
		info, err := tr.LoadCheckpoint(t.Context(), tr.part())
		require.NoError(t, err)
		require.Equal(t, inMemory, info.Status.Step)
		require.Len(t, info.Skipped, lost)
	}
}
