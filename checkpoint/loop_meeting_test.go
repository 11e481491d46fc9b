package checkpoint_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/internal/testing/testenv"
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
	startSignalHandling()
	for _, test := range []struct {
		store    fs.FS
		cacheDir string
	}{{fstest.NewBucket(), ""}, {fstest.NewDisk(), ""}, {fstest.NewBucket(), t.TempDir()}} {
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

func TestSignalToOneRankStopsAllWithinTheGrace(t *testing.T) {
	startSignalHandling()
	for name, test := range map[string]struct {
		stepTime, saveTime time.Duration
		everySteps, at     int64
	}{
		"at the first step":      {stepTime: time.Second},
		"short steps":            {stepTime: 10 * time.Millisecond, at: 700},
		"long steps":             {stepTime: 20 * time.Second, at: 2},
		"short steps, long save": {stepTime: 10 * time.Millisecond, saveTime: 10 * time.Second, everySteps: 100, at: 750},
	} {
		for signalled := range 3 {
			t.Run(name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					bucket := fstest.NewBucket()
					slow := fstest.Intercept(bucket, func(_ context.Context, call fstest.Call) error {
						if writesData(call) && call.Phase == fstest.Before {
							time.Sleep(test.saveTime)
						}
						return nil
					})
					j := startRanks(t, checkpoint.Options{}, slow, slow, slow)
					errs := trainTogether(t, j, checkpoint.LoopOptions{EverySteps: test.everySteps}, 1<<40, test.stepTime, func(loop *checkpoint.Loop, rank int, step int64) bool {
						if rank == signalled && step == test.at {
							loop.Signal()
						}
						return true
					})
					for rank, err := range errs {
						require.ErrorIs(t, err, checkpoint.ErrStopped)
						require.Equal(t, loadStep(t, bucket), j[rank].value)
					}
				})
			})
		}
	}
}

func TestLongStepLeavesTheRestOfTheGraceToTheSave(t *testing.T) {
	startSignalHandling()
	// The signal comes just after the other ranks have looked for a flag and gone on.
	const signalAfter = 10 * time.Millisecond
	for name, test := range map[string]struct{ stepTime, lag time.Duration }{
		"the signalled rank has gone on too":   {stepTime: 24800 * time.Millisecond},
		"the signalled rank is a moment later": {stepTime: 24 * time.Second, lag: 2 * signalAfter},
	} {
		for signalled := range 3 {
			t.Run(name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					bucket := fstest.NewBucket()
					j := startRanks(t, checkpoint.Options{}, bucket, bucket, bucket)
					errs := trainTogether(t, j, checkpoint.LoopOptions{}, 1<<40, test.stepTime, func(loop *checkpoint.Loop, rank int, step int64) bool {
						if rank == signalled && step == 2 {
							time.AfterFunc(signalAfter, loop.Signal)
							time.Sleep(test.lag)
						}
						return true
					})
					for _, err := range errs {
						require.ErrorIs(t, err, checkpoint.ErrStopped)
					}
					require.EqualValues(t, 4, loadStep(t, bucket))
				})
			})
		}
	}
}

// The rule for choosing a Grace in docs/reference/library.md follows from this limit.
func TestRanksStopWithinTheDocumentedTime(t *testing.T) {
	startSignalHandling()
	const grace = 25 * time.Second
	for seed := range testenv.Cases(100) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			upTo := func(limit time.Duration) time.Duration { return time.Duration(random.Int64N(int64(limit))) }
			stepTime := 100*time.Millisecond + upTo(16*time.Second)
			signalled, lag := random.IntN(3), upTo(stepTime/8)
			signalAfter := upTo(stepTime)
			if random.IntN(2) == 0 {
				signalAfter = upTo(lag) // between the ranks' ends of a step
			}

			bucket := fstest.NewBucket()
			j := startRanks(t, checkpoint.Options{}, bucket, bucket, bucket)
			var signalledAt time.Time
			errs := trainTogether(t, j, checkpoint.LoopOptions{Grace: grace}, 1<<40, stepTime-lag, func(loop *checkpoint.Loop, rank int, step int64) bool {
				if rank == signalled && step == 40 {
					signalledAt = time.Now().Add(signalAfter)
					time.AfterFunc(signalAfter, loop.Signal)
				}
				if rank == signalled {
					time.Sleep(lag)
				}
				return true
			})
			for _, err := range errs {
				require.ErrorIs(t, err, checkpoint.ErrStopped, "seed %d", seed)
			}
			limit := max(grace/2, stepTime+grace/8+3*time.Second)
			require.Less(t, time.Since(signalledAt), limit, "seed %d, steps of %v", seed, stepTime)
		})
	}
}

func TestRankThatBreaksKeepsNoneWaitingAtAMeeting(t *testing.T) {
	startSignalHandling()
	synctest.Test(t, func(t *testing.T) {
		bucket := fstest.NewBucket()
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
	startSignalHandling()
	synctest.Test(t, func(t *testing.T) {
		bucket := fstest.NewBucket()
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
