package checkpoint_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

func remove(t *testing.T, fsys fs.FS, numbers ...int64) error {
	_, err := checkpoint.Store{FS: fsys}.Remove(t.Context(), numbers, checkpoint.RemoveOptions{})
	return err
}

func TestRemoveRefusesPinsAndBases(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		store := checkpoint.Store{FS: fsys}
		mustOpen(t, fsys, checkpoint.Options{Deltas: true}).mustSave(t, 1, 2)
		tr := mustOpen(t, fsys, checkpoint.Options{})
		tr.mustSave(t, 3, 4, 5)
		require.NoError(t, store.Pin(t.Context(), 3))

		require.ErrorContains(t, remove(t, fsys, 4, 1), "checkpoint 1 is the base of [2]")
		require.ErrorContains(t, remove(t, fsys, 4, 3), "checkpoint 3 is pinned")
		require.ErrorIs(t, remove(t, fsys, 4, 9), checkpoint.ErrNoCheckpoint)
		planned, err := store.Remove(t.Context(), []int64{2, 1}, checkpoint.RemoveOptions{DryRun: true})
		require.NoError(t, err)
		require.Len(t, planned, 2)
		require.Equal(t, []int64{1, 2, 3, 4, 5}, loadableSteps(t, fsys))

		rewrite(t, fsys, "ckpt-00000004/manifest.json", flip)
		require.NoError(t, remove(t, fsys, 1, 2, 4))
		require.Empty(t, allFiles(t, fsys, "ckpt-00000004"))
		tr.mustSave(t, 6)
		require.Equal(t, []int64{3, 5, 6}, loadableSteps(t, fsys))
	})
}

func TestRemovingTheNewestFencesAWriterThatBuildsOnIt(t *testing.T) {
	withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
		options.Deltas = true
		j := startRanks(t, options, fsys)
		j.mustStore(t, 1, 2)
		if options.CacheDir != "" {
			mustRollBack(t, fsys, 2)
		}
		require.NoError(t, remove(t, fsys, checkpoint.Newest))
		_, err := j[0].save(t.Context(), 3)
		if err == nil {
			err = j.flush(t.Context())
		}
		require.ErrorIs(t, err, checkpoint.ErrFenced)
		j.kill()
		require.Equal(t, []int64{1}, loadableSteps(t, fsys))

		info, err := startAlone(t, fsys, options).LoadCheckpoint(t.Context(), j[0].part())
		require.NoError(t, err)
		require.NotEqual(t, int64(2), info.Status.Step)
	})
}

func TestRemovingTheNewestRacesAPruneOfTheOneBefore(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		racePruneAtEveryCall(t, newFS, checkpoint.Policy{Last: 1}, func(fsys fs.FS) {
			mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1, 2)
		}, func(fsys fs.FS) (check func()) {
			wasThere := len(loadableSteps(t, fsys)) == 2
			_ = remove(t, fsys, 2) // it may refuse
			return func() {
				require.Equal(t, wasThere, len(loadableSteps(t, fsys)) > 0, "each deleted what the other kept")
			}
		})
	})
}

func TestRemovingARollbacksTargetDoesNotReviveWhatItAbandoned(t *testing.T) {
	disk := memfs.NewDisk()
	mustOpen(t, disk, checkpoint.Options{}).mustSave(t, 1, 2, 3)
	mustRollBack(t, disk, 2)
	require.NoError(t, remove(t, disk, checkpoint.Newest))
	require.EqualValues(t, 1, loadStep(t, disk))
	require.Equal(t, []int64{3}, abandonedSteps(t, disk))
}

func TestRemovingTheNewestIsRefusedWhileACacheMayHoldNewerSaves(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir(), Deltas: true}
		mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 0)
		dieInAnOutage(t, fsys, options, 1)
		before := allFiles(t, fsys, ".")
		for _, dryRun := range []bool{true, false} {
			_, err := checkpoint.Store{FS: fsys}.Remove(t.Context(), []int64{2}, checkpoint.RemoveOptions{DryRun: dryRun})
			require.ErrorContains(t, err, "ckpt rollback")
			require.Equal(t, before, allFiles(t, fsys, "."))
		}
		j := startRanks(t, options, fsys)
		j.mustLoad(t, 3, 0)
		require.NoError(t, j[0].Close())
		require.NoError(t, remove(t, fsys, checkpoint.Newest))
	})
}

func TestRemovingTheNewestSparesTheCacheOfAWriterThatOpensBeforeTheFence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket, options := memfs.NewBucket(), checkpoint.Options{CacheDir: t.TempDir()}
		mustOpen(t, bucket, checkpoint.Options{}).mustSave(t, 1)
		var hasOpened atomic.Bool
		view := failWhen(bucket, errInjected, func(call fstest.Call) bool {
			if strings.Contains(call.Name, ".ckpt/caches") && call.Phase == fstest.After && !hasOpened.Swap(true) {
				plugged, unplugged := pluggable(bucket)
				j := startRanks(t, options, plugged)
				unplugged.Store(true)
				j.mustSave(t, 2)
				j.kill()
			}
			return false
		})
		require.ErrorContains(t, remove(t, view, 1), "ckpt rollback")
		startRanks(t, options, bucket).mustLoad(t, 2, 0)
	})
}

func TestRollbackGivesUpCachedSavesSoThatTheNewestCanBeRemoved(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir()}
		mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 7)
		dieInAnOutage(t, fsys, options, 1)
		mustRollBack(t, fsys, 2)
		require.NoError(t, remove(t, fsys, 2))
		startRanks(t, options, fsys).mustLoad(t, 7, 0)
	})
}

// removeAfterLosingTheCache first starts a job without the cache, which lifts the refusal.
func removeAfterLosingTheCache(t *testing.T, fsys fs.FS, number int64) {
	mustOpen(t, fsys, checkpoint.Options{})
	require.NoError(t, remove(t, fsys, number))
}

// dieUnawareOfCommit runs a job that commits checkpoint 2, but never learns that.
func dieUnawareOfCommit(t *testing.T, fsys fs.FS, options checkpoint.Options, ranks int) {
	var unplugged atomic.Bool
	view := failWhen(fsys, errUnplugged, func(call fstest.Call) bool {
		if publishes(2, fstest.After)(call) {
			unplugged.Store(true)
		}
		return unplugged.Load()
	})
	j := startRanks(t, options, slices.Repeat([]fs.FS{view}, ranks)...)
	j.mustStore(t, 1)
	j.mustSave(t, 2)
	require.ErrorIs(t, j.flush(t.Context()), errUnplugged)
	j.kill()
	require.Equal(t, []int64{1, 2}, loadableSteps(t, fsys))
}

func TestRemovedCheckpointDoesNotComeBackFromACache(t *testing.T) {
	for _, ranks := range []int{1, 3} {
		for _, deltas := range []bool{false, true} {
			t.Run(fmt.Sprintf("ranks=%d,deltas=%t", ranks, deltas), func(t *testing.T) {
				inBubbles(t, func(t *testing.T, fsys fs.FS) {
					options := checkpoint.Options{CacheDir: t.TempDir(), Deltas: deltas}
					dieUnawareOfCommit(t, fsys, options, ranks)
					removeAfterLosingTheCache(t, fsys, 2)

					j := startRanks(t, options, slices.Repeat([]fs.FS{fsys}, ranks)...)
					j.mustLoad(t, 1, 0)
					require.NoError(t, errors.Join(eachRank(ranks, func(rank int) error { return j[rank].Close() })...))
					require.Empty(t, allFiles(t, fsys, ".ckpt/caches"))
				})
			})
		}
	}
}

func TestRemovedCheckpointWithADamagedManifestDoesNotComeBack(t *testing.T) {
	for _, ranks := range []int{1, 2} {
		inBubbles(t, func(t *testing.T, fsys fs.FS) {
			options := checkpoint.Options{CacheDir: t.TempDir()}
			dieUnawareOfCommit(t, fsys, options, ranks)
			rewrite(t, fsys, "ckpt-00000002/manifest.json", flip)
			require.NoError(t, remove(t, fsys, 2))
			startRanks(t, options, slices.Repeat([]fs.FS{fsys}, ranks)...).mustLoad(t, 1, 0)
		})
	}
}

func TestRemovingADamagedNewestCostsNoCachedSave(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir()}
		mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 0)
		dieInAnOutage(t, fsys, options, 1)
		rewrite(t, fsys, "ckpt-00000002/manifest.json", flip)
		require.NoError(t, remove(t, fsys, 2))
		startRanks(t, options, fsys).mustLoad(t, 3, 0)
	})
}

func TestRemovedCheckpointThatARecoveryRenumberedDoesNotComeBack(t *testing.T) {
	bucket, options := memfs.NewBucket(), checkpoint.Options{CacheDir: t.TempDir()}
	strand(t, bucket, options, []int64{1}, []int64{2})
	var isDead atomic.Bool
	_, err := openTrainer(t.Context(), failWhen(bucket, errInjected, func(call fstest.Call) bool {
		if publishes(3, fstest.After)(call) {
			isDead.Store(true)
		}
		return isDead.Load()
	}), options)
	require.Error(t, err)
	rewrite(t, bucket, "ckpt-00000003/manifest.json", flip)
	removeAfterLosingTheCache(t, bucket, 3)
	startRanks(t, options, bucket).mustLoad(t, 1, 0)
}

func TestFirstReleasesCacheBringsNoRemovedCheckpointBack(t *testing.T) {
	bucket, options := leftByTheFirstRelease(t)
	mustOpen(t, bucket, checkpoint.Options{}).mustSave(t, 50) // which overtakes the cached saves
	require.NoError(t, remove(t, bucket, checkpoint.Newest))
	require.NoError(t, startAlone(t, bucket, options).Close())
	info, err := checkpoint.Store{FS: bucket}.Describe(t.Context(), checkpoint.Newest)
	require.NoError(t, err)
	require.EqualValues(t, 1, info.Status.Step)
}

// operations are those that fence the writer of a root with two checkpoints.
var operations = map[string]func(*testing.T, fs.FS) error{
	"rm": func(t *testing.T, fsys fs.FS) error { return remove(t, fsys, 2) },
	"rollback": func(t *testing.T, fsys fs.FS) error {
		_, err := checkpoint.Store{FS: fsys}.Rollback(t.Context(), 1, checkpoint.RollbackOptions{})
		return err
	},
}

func TestRefusedOperationWritesNothing(t *testing.T) {
	for name, operate := range operations {
		disk := memfs.NewDisk()
		mustOpen(t, disk, checkpoint.Options{}).mustSave(t, 1, 2)
		require.NoError(t, fs.Touch(t.Context(), disk, ".ckpt/marks/00000001.doomed-by-a-killed-prune"))
		before := allFiles(t, disk, ".")
		require.ErrorContains(t, operate(t, disk), "a prune", name)
		require.Equal(t, before, allFiles(t, disk, "."), name)
	}
}

func TestFailedRollbackLeavesCachedSavesRecoverable(t *testing.T) {
	for n, hasFailed := int64(1), true; hasFailed; n += 7 {
		synctest.Test(t, func(t *testing.T) {
			bucket, options := memfs.NewBucket(), checkpoint.Options{CacheDir: testenv.MemoryDir(t)}
			mustOpen(t, bucket, checkpoint.Options{}).mustSave(t, 0)
			dieInAnOutage(t, bucket, options, 1)
			var calls atomic.Int64
			err := operations["rollback"](t, failWhen(bucket, errInjected, func(fstest.Call) bool { return calls.Add(1) >= n }))
			newest, _ := checkpoint.Store{FS: bucket}.Describe(t.Context(), checkpoint.Newest)
			hasFailed = newest.Number == 2
			if hasFailed {
				require.Error(t, err, "call %d", n)
				startRanks(t, options, bucket).mustLoad(t, 3, 0)
			}
		})
	}
}
