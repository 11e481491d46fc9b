package checkpoint_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
)

func TestLoopGoesOnThroughABoundedNumberOfFailedSaves(t *testing.T) {
	for _, test := range []struct {
		allowed int
		failing []int64
		endsAt  int64
		stored  []int64
	}{
		{0, []int64{2}, 2, []int64{1}},
		{2, []int64{2, 3, 5, 6}, 0, []int64{1, 4, 7}},
		{2, []int64{2, 3, 4}, 4, []int64{1}},
		{2, []int64{7}, 7, []int64{1, 2, 3, 4, 5, 6}},
	} {
		synctest.Test(t, func(t *testing.T) {
			var log logbook
			bucket := memfs.NewBucket()
			view, unplugged := pluggable(bucket)
			tr := startAlone(t, view, checkpoint.Options{Deltas: true, Logger: log.logger()})
			loop := tr.mustResume(t, checkpoint.LoopOptions{EverySteps: 1, MaxFailedSaves: test.allowed})
			for step := range loop.Steps(7) {
				tr.value = step + 1
				unplugged.Store(slices.Contains(test.failing, step+1))
			}
			require.Equal(t, test.stored, loadableSteps(t, bucket))
			require.Equal(t, test.allowed > 0, strings.Contains(log.take(), "training goes on"))
			if test.endsAt == 0 {
				require.NoError(t, loop.Err())
				return
			}
			require.ErrorIs(t, loop.Err(), errUnplugged)
			require.Equal(t, test.endsAt, loop.Status.Step)
		})
	}
}

func TestLoopRepeatsALastPeriodicSaveThatFailed(t *testing.T) {
	for _, async := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			bucket := memfs.NewBucket()
			view := failWhen(bucket, errUnplugged, func(c fstest.Call) bool { return writesData(c) && strings.HasPrefix(c.Name, "ckpt-00000002") })
			tr := startAlone(t, view, checkpoint.Options{})
			loop := tr.mustResume(t, checkpoint.LoopOptions{EverySteps: 1, Async: async, MaxFailedSaves: 1})
			for step := range loop.Steps(2) {
				tr.value = step + 1
				loop.Status.Metrics["loss"] = float64(tr.value)
			}
			require.NoError(t, loop.Err())
			require.Equal(t, []int64{1, 2}, loadableSteps(t, bucket))
			last, err := load(t.Context(), bucket, checkpoint.Newest)
			require.NoError(t, err)
			require.EqualValues(t, 2, last.Status.Metrics["loss"], "the second try has lost the score")
		})
	}
}

func TestLoopNeverGoesOnOnceFenced(t *testing.T) {
	disk := memfs.NewDisk()
	loop := mustOpen(t, disk, checkpoint.Options{}).mustResume(t, checkpoint.LoopOptions{EverySteps: 1, MaxFailedSaves: 9})
	for range loop.Steps(5) {
		mustOpen(t, disk, checkpoint.Options{})
	}
	require.ErrorIs(t, loop.Err(), checkpoint.ErrFenced)
	require.EqualValues(t, 1, loop.Status.Step)
}

func TestLoopsAreBackInStepAfterOneRanksOutage(t *testing.T) {
	const steps, outageFrom, outageTo = 90, 15, 28
	for name, schedule := range map[string]checkpoint.LoopOptions{
		"by steps":       {EverySteps: 10},
		"by time, async": {Every: 10 * time.Second, Async: true},
	} {
		schedule.MaxFailedSaves = 10
		for cutOff := range 2 {
			t.Run(fmt.Sprint(name, ", rank ", cutOff), func(t *testing.T) {
				withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
					options.Deltas = true
					views := []fs.FS{fsys, fsys}
					var unplugged *atomic.Bool
					views[cutOff], unplugged = pluggable(fsys)
					j := startRanks(t, options, views...)
					require.NoError(t, errors.Join(trainTogether(t, j, schedule, steps, time.Second, func(_ *checkpoint.Loop, rank int, step int64) bool {
						if rank == cutOff {
							unplugged.Store(outageFrom <= step && step < outageTo)
						}
						return true
					})...))
					stored := loadableSteps(t, fsys)
					require.EqualValues(t, steps, stored[len(stored)-1])
					require.Greater(t, stored[len(stored)-3], int64(outageTo), "periodic saves land again: %v", stored)
				})
			})
		}
	}
}

func TestLoopCatchesUpWithASaveThatItNeverHeardOf(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket := memfs.NewBucket()
		var hasMissed atomic.Bool
		deaf := failWhen(bucket, errUnplugged, func(call fstest.Call) bool {
			if call.Op != "Open" || call.Phase != fstest.After || !strings.Contains(call.Name, "/decision-") {
				return false
			}
			decision, _ := fs.ReadFile(t.Context(), bucket, call.Name)
			return strings.Contains(string(decision), `"Save":true`) && !hasMissed.Swap(true)
		})
		j, schedule := startRanks(t, checkpoint.Options{}, bucket, deaf), checkpoint.LoopOptions{Every: 10 * time.Second, MaxFailedSaves: 5}
		require.NoError(t, errors.Join(trainTogether(t, j, schedule, 40, time.Second, func(*checkpoint.Loop, int, int64) bool { return true })...))
		require.True(t, hasMissed.Load())
		require.EqualValues(t, 40, loadStep(t, bucket))
	})
}

func TestLoopWithACacheTrainsThroughAnOutage(t *testing.T) {
	for _, async := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			bucket := memfs.NewBucket()
			view, unplugged := pluggable(bucket)
			tr := startAlone(t, view, checkpoint.Options{CacheDir: t.TempDir(), Incremental: true})
			loop := tr.mustResume(t, checkpoint.LoopOptions{EverySteps: 1, Async: async})
			for step := range loop.Steps(10) {
				tr.value = step + 1
				unplugged.Store(step < 8)
				time.Sleep(time.Hour)
			}
			require.NoError(t, loop.Err())
			require.NoError(t, tr.Close())
			require.EqualValues(t, 10, loadStep(t, bucket))
		})
	}
}
