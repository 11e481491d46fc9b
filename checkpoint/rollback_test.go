package checkpoint_test

import (
	"context"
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

func mustRollBack(t *testing.T, fsys fs.FS, number int64) checkpoint.RolledBack {
	t.Helper()
	result, err := checkpoint.Store{FS: fsys}.Rollback(t.Context(), number, checkpoint.RollbackOptions{})
	require.NoError(t, err)
	return result
}

func abandonedSteps(t *testing.T, fsys fs.FS) (steps []int64) {
	t.Helper()
	infos, err := checkpoint.Store{FS: fsys}.List(t.Context())
	require.NoError(t, err)
	for _, info := range infos {
		if info.Abandoned {
			steps = append(steps, info.Status.Step)
		}
	}
	return steps
}

func (j job) rollBack(ctx context.Context, number int64) error {
	return errors.Join(eachRank(len(j), func(rank int) error {
		_, err := j[rank].Rollback(ctx, number, j[rank].part())
		return err
	})...)
}

func TestRollbackOutlastsRestartsAndIsNeverFallenBackPast(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		old := mustOpen(t, fsys, checkpoint.Options{})
		old.mustSave(t, 1, 2, 3)
		require.NoError(t, checkpoint.Store{FS: fsys}.Pin(t.Context(), 3))
		result := mustRollBack(t, fsys, 2)
		require.EqualValues(t, 2, result.To.Status.Step)
		require.Len(t, result.Abandoned, 1)
		_, err := old.save(t.Context(), 99)
		require.ErrorIs(t, err, checkpoint.ErrFenced)

		tr := mustOpen(t, fsys, keepLast(2))
		job{tr}.mustLoad(t, 2, 0)
		newest := tr.mustSave(t, 4)
		require.Equal(t, []int64{2, 3, 4}, loadableSteps(t, fsys), "3 is pinned, and takes no place under the rule")
		require.Equal(t, []int64{3}, abandonedSteps(t, fsys))
		rewrite(t, fsys, fmt.Sprintf("ckpt-%08d/counter/amount", newest.Number), flip)
		job{mustOpen(t, fsys, keepLast(2))}.mustLoad(t, 2, 1)
	})
}

func TestRollbackCanBeUndoneUntilAPrune(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		fsys := newFS()
		store := checkpoint.Store{FS: fsys}
		mustOpen(t, fsys, checkpoint.Options{Deltas: true}).mustSave(t, 1, 2, 3)
		before := allFiles(t, fsys, ".")
		result, err := store.Rollback(t.Context(), 1, checkpoint.RollbackOptions{DryRun: true})
		require.NoError(t, err)
		require.Len(t, result.Abandoned, 2)
		require.Equal(t, before, allFiles(t, fsys, "."))

		mustRollBack(t, fsys, 1)
		mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 20)
		require.Equal(t, []int64{2, 3}, abandonedSteps(t, fsys))
		mustRollBack(t, fsys, 3)
		require.EqualValues(t, 3, loadStep(t, fsys))
		require.Equal(t, []int64{20}, abandonedSteps(t, fsys))

		mustPrune(t, fsys, checkpoint.Policy{Last: 5})
		require.Equal(t, []int64{1, 2, 3}, loadableSteps(t, fsys))
		mustOpen(t, fsys, keepLast(1)).mustSave(t, 4, 5)
		require.Len(t, allFiles(t, fsys, "."), 6, "no rollback or mark is left")
	})
}

func TestUndoingARollbackOutlastsASweep(t *testing.T) {
	disk := memfs.NewDisk()
	mustOpen(t, disk, checkpoint.Options{}).mustSave(t, 1, 2, 3)
	mustRollBack(t, disk, 1)
	mustRollBack(t, disk, 3) // which abandons only the first rollback
	mustOpen(t, disk, keepLast(9)).mustSave(t, 4, 5)
	require.Equal(t, []int64{1, 2, 3, 4, 5}, loadableSteps(t, disk))
}

func TestRollbackToADamagedOrMissingCheckpointFencesNobody(t *testing.T) {
	disk := memfs.NewDisk()
	store, tr := checkpoint.Store{FS: disk}, mustOpen(t, disk, checkpoint.Options{})
	tr.mustSave(t, 1, 2)
	rewrite(t, disk, "ckpt-00000001/counter/amount", flip)
	_, err := store.Rollback(t.Context(), 1, checkpoint.RollbackOptions{})
	require.ErrorIs(t, err, checkpoint.ErrCorrupt)
	_, err = store.Rollback(t.Context(), 7, checkpoint.RollbackOptions{})
	require.ErrorIs(t, err, checkpoint.ErrNoCheckpoint)
	tr.mustSave(t, 3)

	_, err = tr.Rollback(t.Context(), 1, tr.part())
	require.ErrorIs(t, err, checkpoint.ErrCorrupt)
	require.EqualValues(t, 3, tr.value)
	require.EqualValues(t, 3, loadStep(t, disk))
	tr.mustSave(t, 4)
}

func TestRollbackSurvivesDamageToItsManifest(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		for _, harm := range []func([]byte) []byte{flip, func([]byte) []byte { return nil }} {
			fsys := newFS()
			mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1, 2, 3)
			mustRollBack(t, fsys, 2)
			rewrite(t, fsys, "ckpt-00000004/manifest.json", harm)
			require.EqualValues(t, 2, loadStep(t, fsys))
			mustOpen(t, fsys, keepLast(2)).mustSave(t, 4)
			require.Equal(t, []int64{2, 4}, loadableSteps(t, fsys))
		}
	})
}

func TestFaultAtEveryCallOfARollback(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		for _, strike := range []func(fs.FS) (fs.FS, bool){crash, powerCut, oneCall} {
			outcomes := map[int64]bool{}
			for n, isStruck := int64(1), true; isStruck; n += testenv.Stride() {
				fsys := newFS()
				mustOpen(t, fsys, checkpoint.Options{Deltas: true}).mustSave(t, 1, 2, 3)
				var calls atomic.Int64
				var dead atomic.Bool
				after := fsys
				faulty := failWhen(fsys, errInjected, func(fstest.Call) bool {
					if calls.Add(1) != n {
						return dead.Load()
					}
					survivor, isLasting := strike(fsys)
					after = survivor
					dead.Store(isLasting)
					return true
				})
				_, err := checkpoint.Store{FS: faulty}.Rollback(t.Context(), 2, checkpoint.RollbackOptions{})
				isStruck = calls.Load() >= n

				step := loadStep(t, after)
				outcomes[step] = true
				if err == nil {
					require.EqualValues(t, 2, step, "fault %d undid an acknowledged rollback", n)
				}
				tr := mustOpen(t, after, keepLast(2))
				job{tr}.mustLoad(t, step, 0)
				tr.mustSave(t, 4)
				require.Empty(t, abandonedSteps(t, after))
				require.Contains(t, loadableSteps(t, after), step)
			}
			require.Equal(t, map[int64]bool{2: true, 3: true}, outcomes)
		}
	})
}

// The prune plans to delete checkpoint 1, and is paused at each of its calls in turn.
func TestRollbackRacesAPruneOfItsTarget(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		outcomes := map[int64]bool{}
		racePruneAtEveryCall(t, newFS, checkpoint.Policy{Last: 1}, func(fsys fs.FS) {
			mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1, 2)
		}, func(fsys fs.FS) (check func()) {
			_, err := checkpoint.Store{FS: fsys}.Rollback(t.Context(), 1, checkpoint.RollbackOptions{})
			want := int64(1)
			if err != nil {
				want = 2
			}
			outcomes[want] = true
			return func() { require.Equal(t, want, loadStep(t, fsys), "the rollback returned %v", err) }
		})
		require.Len(t, outcomes, 2)
	})
}

func TestRunningJobRollsItselfBack(t *testing.T) {
	withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
		options.Deltas, options.Incremental = true, true
		j := startRanks(t, options, fsys, fsys, fsys)
		j.mustSave(t, 10, 20, 30)
		require.NoError(t, j.rollBack(t.Context(), 2))
		for _, tr := range j {
			require.EqualValues(t, 20, tr.value)
		}
		require.Equal(t, []int64{30}, abandonedSteps(t, fsys))
		j.mustStore(t, 21, 22)
		require.NoError(t, j.rollBack(t.Context(), 5))
		j.kill()

		j = startRanks(t, options, fsys, fsys, fsys)
		j.mustLoad(t, 21, 0)
		mustPrune(t, fsys, checkpoint.Policy{Last: 2})
		require.Equal(t, []int64{10, 20, 21}, loadableSteps(t, fsys), "10 is the base of 20")
	})
}

func TestRollbackFailsOnAllRanksIfOneCannotLoad(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		j := startRanks(t, checkpoint.Options{}, fsys, fsys)
		j.mustSave(t, 1, 2)
		rewrite(t, fsys, "ckpt-00000001/counter/rank-00001/amount", flip)
		require.ErrorIs(t, j.rollBack(t.Context(), 1), checkpoint.ErrCorrupt)
		require.EqualValues(t, 2, j[0].value)
		require.Empty(t, abandonedSteps(t, fsys))
		j.mustSave(t, 3)
	})
}

func TestRollbackAbandonsWhatACacheStillHolds(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir()}
		view, unplugged := pluggable(fsys)
		j := startRanks(t, options, view)
		j.mustStore(t, 1, 2)
		unplugged.Store(true)
		j.mustSave(t, 3)
		j.kill()

		mustRollBack(t, fsys, 1)
		mustPrune(t, fsys, checkpoint.Policy{Last: 1})
		startRanks(t, options, fsys).mustLoad(t, 1, 0)
	})
}

func TestRunningJobUploadsBeforeItRollsBack(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		view, unplugged := pluggable(fsys)
		j := startRanks(t, checkpoint.Options{CacheDir: t.TempDir()}, view)
		j.mustStore(t, 1)
		unplugged.Store(true)
		j.mustSave(t, 2)
		synctest.Wait()
		unplugged.Store(false)
		require.NoError(t, j.rollBack(t.Context(), 1))
		require.Equal(t, []int64{2}, abandonedSteps(t, fsys), "the rollback could not be undone")
	})
}

func TestLoopGoesOnFromItsRollback(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := memfs.NewDisk()
		j := startRanks(t, checkpoint.Options{Deltas: true}, disk, disk)
		require.NoError(t, errors.Join(eachRank(len(j), func(rank int) error {
			tr := j[rank]
			loop := tr.mustResume(t, checkpoint.LoopOptions{EverySteps: 2, Async: true})
			var seen []string
			for step := range loop.Steps(7) {
				seen = append(seen, fmt.Sprint(step))
				tr.value++
				if len(seen) == 6 {
					loop.Rollback(1)
				}
			}
			if got := strings.Join(seen, ""); got != "01234523456" {
				return fmt.Errorf("the steps were %s", got)
			}
			return loop.Err()
		})...))
		require.Equal(t, []int64{2, 4, 4, 6, 7}, loadableSteps(t, disk))
		require.Equal(t, []int64{4}, abandonedSteps(t, disk))
	})
}

func TestLoopRollsBackOutsideAWholeIteration(t *testing.T) {
	resume := func(t *testing.T) (fs.FS, *checkpoint.Loop) {
		disk := memfs.NewDisk()
		tr := mustOpen(t, disk, checkpoint.Options{})
		tr.mustSave(t, 1, 2, 3)
		loop := tr.mustResume(t, checkpoint.LoopOptions{})
		return disk, loop
	}
	t.Run("before a break", func(t *testing.T) {
		disk, loop := resume(t)
		for range loop.Steps(9) {
			loop.Rollback(1)
			break
		}
		require.NoError(t, loop.Err())
		require.EqualValues(t, 1, loadStep(t, disk))
	})
	t.Run("before the first", func(t *testing.T) {
		disk, loop := resume(t)
		loop.Rollback(1)
		require.Equal(t, []int64{1, 2}, slices.Collect(loop.Steps(3)))
		require.Equal(t, []int64{2, 3}, abandonedSteps(t, disk))
	})
}
