package checkpoint_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

func TestUploadsAreRetriedUntilTheyLand(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		var log logbook
		view, unplugged := pluggable(fsys)
		j := startRanks(t, checkpoint.Options{CacheDir: t.TempDir(), Deltas: true, Logger: log.logger()}, view)
		j.mustStore(t, 1)
		require.Zero(t, j[0].Lag())

		unplugged.Store(true)
		began := time.Now()
		for step := int64(2); step <= 6; step++ {
			j.mustSave(t, step)
			time.Sleep(time.Minute)
		}
		lag := j[0].Lag()
		require.ErrorIs(t, lag.Err, errUnplugged)
		require.Equal(t, checkpoint.Lag{Saves: 5, FirstStep: 2, LastStep: 6, Since: began.UTC(), Err: lag.Err}, lag)
		require.Contains(t, log.take(), "its upload failed")
		for range 2 {
			require.Error(t, j.flush(t.Context()), "for as long as the store is behind")
		}

		unplugged.Store(false)
		time.Sleep(time.Minute) // with no further call
		require.EqualValues(t, 6, loadStep(t, fsys))
		require.Zero(t, j[0].Lag())
		require.NoError(t, j[0].Close())
	})
}

func TestUploadWhoseReplyWasLostIsNotRepeated(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		var unplugged atomic.Bool
		view := failWhen(fsys, errUnplugged, func(call fstest.Call) bool {
			if publishes(1, fstest.After)(call) {
				unplugged.Store(true)
			}
			return unplugged.Load()
		})
		j := startRanks(t, checkpoint.Options{CacheDir: t.TempDir()}, view)
		j.mustSave(t, 1)
		require.Error(t, j.flush(t.Context()))
		unplugged.Store(false)
		require.NoError(t, j.flush(t.Context()))
		j.mustStore(t, 2)
		require.Equal(t, []int64{1, 2}, loadableSteps(t, fsys))
	})
}

func TestRankLearnsOfAnUploadThatLandedUnheard(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		view, unplugged := pluggable(fsys)
		leader := fstest.Intercept(fsys, func(_ context.Context, call fstest.Call) error {
			if publishes(1, fstest.After)(call) {
				unplugged.Store(true)
			}
			return nil
		})
		j := startRanks(t, checkpoint.Options{CacheDir: t.TempDir()}, leader, view)
		j.mustSave(t, 1)
		require.Error(t, j.flush(t.Context()))
		unplugged.Store(false)
		require.NoError(t, j.flush(t.Context()))
		require.Zero(t, j[1].Lag())
	})
}

func TestUploadLandsSoonAfterOneRanksLongOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket := memfs.NewBucket()
		view, unplugged := pluggable(bucket)
		j := startRanks(t, checkpoint.Options{CacheDir: t.TempDir()}, bucket, view)
		unplugged.Store(true)
		j.mustSave(t, 1)
		time.Sleep(30 * time.Minute) // the ranks try at different rates
		unplugged.Store(false)
		time.Sleep(40 * time.Second)
		require.EqualValues(t, 1, loadStep(t, bucket))
	})
}

func TestLoadTellsOfACachedSaveThatIsLost(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		view, unplugged := pluggable(fsys)
		options := checkpoint.Options{CacheDir: t.TempDir()}
		j := startRanks(t, options, view)
		j.mustStore(t, 1)
		unplugged.Store(true)
		j.mustSave(t, 2)
		synctest.Wait()
		require.NoError(t, os.Remove(cachedFiles(t, options.CacheDir, "amount")[1]))
		unplugged.Store(false)
		require.ErrorIs(t, j.flush(t.Context()), checkpoint.ErrCorrupt)
		j.mustLoad(t, 1, 1)
	})
}

func TestLoadSeesSavesThatAreOnlyInTheCache(t *testing.T) {
	for _, ranks := range []int{1, 2} {
		synctest.Test(t, func(t *testing.T) {
			var isReadOnly atomic.Bool
			view := failWhen(memfs.NewBucket(), errUnplugged, func(call fstest.Call) bool { return isReadOnly.Load() && writesData(call) })
			j := startRanks(t, checkpoint.Options{CacheDir: t.TempDir(), Deltas: true, Incremental: true}, slices.Repeat([]fs.FS{view}, ranks)...)
			j.mustStore(t, 1)
			isReadOnly.Store(true)
			j.mustSave(t, 2, 3, 4)
			if ranks == 1 {
				j[0].value = 0
				j.mustLoad(t, 4, 0)
				return
			}
			// Ranks may need each other's files, so they fail rather than go back.
			for _, err := range eachRank(ranks, func(rank int) error {
				_, err := j[rank].LoadCheckpoint(t.Context(), j[rank].part())
				return err
			}) {
				require.ErrorContains(t, err, "not in the store yet")
			}
			isReadOnly.Store(false)
			j.mustLoad(t, 4, 0)
		})
	}
}

func TestLoneWritersCacheStaysBoundedInAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket := memfs.NewBucket()
		view, unplugged := pluggable(bucket)
		options := checkpoint.Options{CacheDir: t.TempDir(), Incremental: true}
		j := startRanks(t, options, view)
		unplugged.Store(true)
		for step := range int64(12) {
			j.mustSave(t, step+1)
			synctest.Wait()
			require.LessOrEqual(t, len(cachedFiles(t, options.CacheDir, "amount*")), 3)
		}
		j[0].value = 0
		j.mustLoad(t, 12, 0)
		unplugged.Store(false)
		require.NoError(t, j.flush(t.Context()))
		require.EqualValues(t, 12, loadStep(t, bucket))
	})
}

func TestRanksRefuseSavesOnceTheirCachesAreFull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket := memfs.NewBucket()
		view, unplugged := pluggable(bucket)
		options := checkpoint.Options{CacheDir: t.TempDir(), CacheSize: 1}
		j := startRanks(t, options, view, view)
		unplugged.Store(true)
		j.mustSave(t, 1, 2, 3, 4)
		for _, err := range j.save(t.Context(), 5) {
			require.ErrorContains(t, err, "the cache is full")
		}
		require.Len(t, cachedFiles(t, options.CacheDir, "rank-*/amount"), 2*4)
		unplugged.Store(false)
		time.Sleep(time.Minute)
		require.Equal(t, []int64{4}, loadableSteps(t, bucket), "the newest goes first")
		j.mustStore(t, 6)
		require.Len(t, cachedFiles(t, options.CacheDir, "rank-*/amount"), 2)
	})
}

func TestOneRanksFailedCaptureFailsAll(t *testing.T) {
	withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
		options.Deltas = true
		j := startRanks(t, options, fsys, fsys)
		j.mustStore(t, 1)
		for _, err := range eachRank(2, func(rank int) error {
			j[rank].value = 2
			part := []checkpoint.Part{j[0].part(), scripted{err: errInjected}.part()}[rank]
			_, err := j[rank].SaveCheckpoint(t.Context(), trainstatus.Status{Step: 2}, part)
			return err
		}) {
			require.ErrorContains(t, err, errInjected.Error())
		}
		j.mustStore(t, 3)
		require.Equal(t, []int64{1, 3}, loadableSteps(t, fsys))
	})
}

func TestRanksAreBackInStepAfterOneRanksOutage(t *testing.T) {
	for cutOff := range 2 {
		for _, inLockstep := range []bool{true, false} {
			t.Run(fmt.Sprintf("rank=%d,lockstep=%t", cutOff, inLockstep), func(t *testing.T) {
				withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
					options.Deltas = true
					views := []fs.FS{fsys, fsys}
					var unplugged *atomic.Bool
					views[cutOff], unplugged = pluggable(fsys)
					j := startRanks(t, options, views...)
					j.mustStore(t, 1)
					allReduce := newBarrier(2)
					eachRank(2, func(rank int) error {
						for step := int64(2); step <= 6; step++ {
							if inLockstep {
								allReduce.wait()
							}
							time.Sleep(time.Second)
							if rank == cutOff {
								unplugged.Store(step <= 4)
							}
							_, _ = j[rank].save(t.Context(), step)
						}
						return nil
					})
					require.NoError(t, j.flush(t.Context()))
					require.EqualValues(t, 6, loadStep(t, fsys))
					require.Less(t, timeTaken(func() { j.mustStore(t, 7) }), 5*time.Second)
					j.mustLoad(t, 7, 0)
				})
			})
		}
	}
}

func TestRankWhoseSaveNeverGotItsTurnStaysInStep(t *testing.T) {
	withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
		var isSlow atomic.Bool
		slow, gate := holdAt(fsys, func(call fstest.Call) bool { return isSlow.Load() && writesData(call) })
		j := startRanks(t, options, fsys, slow)
		isSlow.Store(true)
		for _, tr := range j {
			tr.value = 1
			_, err := tr.SaveCheckpointAsync(t.Context(), trainstatus.Status{Step: 1}, tr.part())
			require.NoError(t, err)
		}
		flushed := inBackground(func() (any, error) { return nil, j[1].Flush(t.Context()) })
		time.Sleep(time.Second)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.Error(t, j.save(ctx, 2)[1])
		close(gate.opened)
		_, _ = flushed()

		_ = j.save(t.Context(), 3)
		j.mustStore(t, 4)
		j.mustLoad(t, 4, 0)
	})
}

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
