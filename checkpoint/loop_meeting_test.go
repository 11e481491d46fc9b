package checkpoint_test

import (
	"context"
	"errors"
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

// trainTogether runs the ranks' loops in step. Each iteration ends with body, and a
// rank breaks if that returns false.
func trainTogether(t *testing.T, j job, options checkpoint.LoopOptions, steps int64, stepTime time.Duration, body func(loop *checkpoint.Loop, rank int, step int64) bool) []error {
	allReduce := newBarrier(len(j))
	return eachRank(len(j), func(rank int) error {
		loop := j[rank].mustResume(t, options)
		for step := range loop.Steps(steps) {
			time.Sleep(stepTime)
			allReduce.wait()
			j[rank].value = step + 1
			if !body(loop, rank, step) {
				break
			}
		}
		return loop.Err()
	})
}

func TestLoopWritesNothingBetweenSaves(t *testing.T) {
	for _, test := range []struct {
		store    fs.FS
		cacheDir string
	}{{memfs.NewBucket(), ""}, {memfs.NewDisk(), ""}, {memfs.NewBucket(), t.TempDir()}} {
		synctest.Test(t, func(t *testing.T) {
			store := test.store
			var writes, atStart atomic.Int64
			view := fstest.Intercept(store, func(_ context.Context, call fstest.Call) error {
				if call.Op != "Open" && call.Op != "List" && call.Op != "Stat" {
					writes.Add(1)
				}
				return nil
			})
			j := startRanks(t, checkpoint.Options{CacheDir: test.cacheDir}, view, view, view)
			errs := trainTogether(t, j, checkpoint.LoopOptions{EverySteps: 300, Every: time.Hour}, 600, time.Second, func(_ *checkpoint.Loop, rank int, step int64) bool {
				if rank == 0 && (step == 0 || step == 310) {
					atStart.Store(writes.Load())
				}
				if rank == 0 && step%300 == 298 && writes.Load() != atStart.Load() {
					t.Errorf("%d writes in the five idle minutes before step %d", writes.Load()-atStart.Load(), step)
				}
				return true
			})
			require.NoError(t, errors.Join(errs...))
			require.Equal(t, []int64{300, 600}, loadableSteps(t, store))
		})
	}
}

func TestRankThatBreaksKeepsNoneWaitingAtAMeeting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket := memfs.NewBucket()
		j, began := startRanks(t, checkpoint.Options{}, bucket, bucket), time.Now()
		// Rank 1 is gone by the time that rank 0 wants a save.
		errs := eachRank(2, func(rank int) error {
			loop := j[rank].mustResume(t, checkpoint.LoopOptions{Every: 10 * time.Second})
			for step := range loop.Steps(100) {
				if step == 20 {
					break
				}
				time.Sleep(time.Duration(1-rank) * time.Second)
			}
			return loop.Err()
		})
		require.NoError(t, errors.Join(errs...))
		require.Less(t, time.Since(began), 25*time.Second)
	})
}

func TestRankThatPassesTheStopInAnOutageEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket := memfs.NewBucket()
		deafUntil := time.Now().Add(20 * time.Second)
		deaf := failWhen(bucket, errUnplugged, func(call fstest.Call) bool {
			return strings.Contains(call.Name, "/meetings/") && strings.Contains(call.Name, "/decision-") && time.Now().Before(deafUntil)
		})
		j := startRanks(t, checkpoint.Options{}, bucket, deaf)
		errs := eachRank(2, func(rank int) error {
			loop := j[rank].mustResume(t, checkpoint.LoopOptions{MaxFailedSaves: 9})
			for step := range loop.Steps(1000) {
				if rank == 0 && step == 2 {
					loop.Signal()
				}
				time.Sleep(time.Second)
			}
			return loop.Err()
		})
		require.ErrorIs(t, errs[0], context.DeadlineExceeded)
		require.ErrorContains(t, errs[1], "the other ranks stopped")
		require.Empty(t, loadableSteps(t, bucket))
	})
}

func TestRanksDoNotMeetAtEveryFastStep(t *testing.T) {
	var meetings atomic.Int64
	counted := fstest.Intercept(memfs.NewBucket(), func(_ context.Context, call fstest.Call) error {
		if call.Op == "Create" && call.Phase == fstest.After && strings.Contains(call.Name, "/decision/") {
			meetings.Add(1)
		}
		return nil
	})
	j := launch(t, counted, "id", 2, checkpoint.Options{})
	require.NoError(t, errors.Join(eachRank(2, func(rank int) error {
		loop := j[rank].mustResume(t, checkpoint.LoopOptions{Grace: time.Hour})
		for range loop.Steps(300) {
			j[rank].value++
		}
		return loop.Err()
	})...))
	require.Less(t, meetings.Load(), int64(20))
}
