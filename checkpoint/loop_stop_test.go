package checkpoint_test

import (
	"context"
	"math/rand/v2"
	"path"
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
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

func TestSignalToOneRankStopsAllWithinTheGrace(t *testing.T) {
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
					bucket := memfs.NewBucket()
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
	// The signal comes just after the other ranks have looked for a flag and gone on.
	const signalAfter = 10 * time.Millisecond
	for name, test := range map[string]struct{ stepTime, lag time.Duration }{
		"the signalled rank has gone on too":   {stepTime: 24800 * time.Millisecond},
		"the signalled rank is a moment later": {stepTime: 24 * time.Second, lag: 2 * signalAfter},
	} {
		for signalled := range 3 {
			t.Run(name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					bucket := memfs.NewBucket()
					j := startRanks(t, checkpoint.Options{}, bucket, bucket, bucket)
					errs := trainTogether(t, j, checkpoint.LoopOptions{}, 1<<40, test.stepTime, func(loop *checkpoint.Loop, rank int, step int64) bool {
						if rank == signalled && step == 2 {
							time.AfterFunc(signalAfter, loop.Signal)
							time.Sleep(test.lag)
						}
						return true
					})
					requireAllFail(t, errs, checkpoint.ErrStopped)
					require.EqualValues(t, 4, loadStep(t, bucket))
				})
			})
		}
	}
}

// The rule for choosing a Grace in docs/reference/library.md follows from this limit.
func TestRanksStopWithinTheDocumentedTime(t *testing.T) {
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

			bucket := memfs.NewBucket()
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

func TestRanksStopInTimeWhenStepsSlowDown(t *testing.T) {
	for name, test := range map[string]struct {
		slowerBy     time.Duration
		cannotRemeet bool
	}{
		"a little":                     {slowerBy: 100 * time.Millisecond},
		"sevenfold":                    {slowerBy: 600 * time.Millisecond},
		"sixtyfold":                    {slowerBy: 6 * time.Second},
		"and the second meeting fails": {slowerBy: 400 * time.Millisecond, cannotRemeet: true},
	} {
		for signalled := range 2 {
			t.Run(name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					bucket := memfs.NewBucket()
					var hasDecided atomic.Bool
					view := failWhen(bucket, errUnplugged, func(call fstest.Call) bool {
						if !test.cannotRemeet || call.Op != "Create" || call.Phase != fstest.Before || !strings.Contains(call.Name, "/meetings/") {
							return false
						}
						return !hasDecided.CompareAndSwap(false, strings.Contains(call.Name, "/decision-"))
					})
					j := startRanks(t, checkpoint.Options{}, view, view)
					errs := trainTogether(t, j, checkpoint.LoopOptions{}, 1000, 100*time.Millisecond, func(loop *checkpoint.Loop, rank int, step int64) bool {
						if rank == signalled && step == 100 {
							loop.Signal()
						}
						if step > 100 {
							time.Sleep(test.slowerBy)
						}
						return true
					})
					for rank, err := range errs {
						require.ErrorIs(t, err, checkpoint.ErrStopped)
						require.Equal(t, []int64{j[rank].value}, loadableSteps(t, bucket))
					}
				})
			})
		}
	}
}

func TestRankFarBehindCallsNoSecondMeeting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket := memfs.NewBucket()
		var decisions atomic.Int64
		view := fstest.Intercept(bucket, func(_ context.Context, call fstest.Call) error {
			isDecision := strings.Contains(call.Name, "/meetings/") && strings.Contains(call.Name, "/decision-")
			if isDecision && call.Op == "Create" && call.Phase == fstest.After {
				decisions.Add(1)
			}
			return nil
		})
		j := startRanks(t, checkpoint.Options{}, view, view)
		// No all-reduce keeps these ranks in step. Rank 1 is five steps behind at its signal.
		errs := eachRank(2, func(rank int) error {
			loop := j[rank].mustResume(t, checkpoint.LoopOptions{Grace: time.Minute})
			for step := range loop.Steps(1000) {
				time.Sleep(6 * time.Second)
				if rank == 1 && step == 0 {
					time.Sleep(28 * time.Second)
				}
				if rank == 1 && step == 30 {
					loop.Signal()
				}
			}
			return loop.Err()
		})
		requireAllFail(t, errs, checkpoint.ErrStopped)
		require.EqualValues(t, 1, decisions.Load())
	})
}

func TestShortOutageDoesNotCostTheLastSave(t *testing.T) {
	// The second step runs from 15 to 30 seconds, and the signal comes in its fourth.
	for name, outageAt := range map[string]time.Duration{"before the signal": 15 * time.Second, "at the signal": 18 * time.Second} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				bucket, began := memfs.NewBucket(), time.Now()
				view := failWhen(bucket, errUnplugged, func(fstest.Call) bool { return time.Since(began).Truncate(time.Second) == outageAt })
				j := startRanks(t, checkpoint.Options{}, view, view)
				options := checkpoint.LoopOptions{Every: 14 * time.Second, MaxFailedSaves: 9}
				errs := trainTogether(t, j, options, 1000, 15*time.Second, func(loop *checkpoint.Loop, _ int, step int64) bool {
					if step == 0 {
						time.AfterFunc(3*time.Second, loop.Signal)
					}
					return true
				})
				requireAllFail(t, errs, checkpoint.ErrStopped)
				require.EqualValues(t, 2, loadStep(t, bucket))
			})
		})
	}
}

func TestStopThatCannotBeAgreedIsCalledForAtAModestRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var reports atomic.Int64
		view := failWhen(memfs.NewBucket(), errUnplugged, func(call fstest.Call) bool {
			isReport := call.Op == "Create" && strings.Contains(call.Name, "/meetings/") && strings.HasSuffix(path.Dir(call.Name), "/0/0")
			return isReport && reports.Add(1) < 1000
		})
		j, began := startRanks(t, checkpoint.Options{}, view, view), time.Now()
		errs := eachRank(2, func(rank int) error {
			loop := j[rank].mustResume(t, checkpoint.LoopOptions{MaxFailedSaves: 1})
			loop.Signal()
			for range loop.Steps(1000) {
				time.Sleep(time.Second)
			}
			return loop.Err()
		})
		for _, err := range errs {
			require.Error(t, err)
			require.NotErrorIs(t, err, checkpoint.ErrStopped)
		}
		require.InDelta(t, 25, time.Since(began).Seconds(), 2)
		require.Greater(t, reports.Load(), int64(5))
		require.Less(t, reports.Load(), int64(200))
	})
}

func TestSignalStopsRanksThatTrainInShortRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket, allReduce := memfs.NewBucket(), newBarrier(2)
		j := startRanks(t, checkpoint.Options{}, bucket, bucket)
		errs := eachRank(2, func(rank int) error {
			loop := j[rank].mustResume(t, checkpoint.LoopOptions{})
			for total := int64(10); total <= 50 && loop.Err() == nil; total += 10 {
				for step := range loop.Steps(total) {
					if rank == 1 && step == 17 {
						loop.Signal()
					}
					time.Sleep(100 * time.Millisecond)
					allReduce.wait()
					j[rank].value = step + 1
				}
			}
			return loop.Err()
		})
		for rank, err := range errs {
			require.ErrorIs(t, err, checkpoint.ErrStopped)
			require.Equal(t, j[rank].value, loadStep(t, bucket))
		}
		require.Less(t, j[0].value, int64(30), "the stop comes in the next run at the latest")
	})
}

func TestRollbackAfterASignalStartsNoOtherStep(t *testing.T) {
	for _, ranks := range []int{1, 2} {
		synctest.Test(t, func(t *testing.T) {
			bucket := memfs.NewBucket()
			j := startRanks(t, checkpoint.Options{}, slices.Repeat([]fs.FS{bucket}, ranks)...)
			errs := trainTogether(t, j, checkpoint.LoopOptions{EverySteps: 1}, 1000, 15*time.Second, func(loop *checkpoint.Loop, _ int, step int64) bool {
				if step == 1 {
					time.AfterFunc(time.Second, loop.Signal)
				}
				if step == 2 {
					loop.Rollback(1)
				}
				return true
			})
			requireAllFail(t, errs, checkpoint.ErrStopped)
			require.EqualValues(t, 1, loadStep(t, bucket))
		})
	}
}

type panicsWhenEncoded struct{}

func (panicsWhenEncoded) MarshalJSON() ([]byte, error) { panic("the trainer's own fault") }

func TestPanicInTheLastSaveReachesTheTrainer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket := memfs.NewBucket()
		j, panics := startRanks(t, checkpoint.Options{}, bucket, bucket), make([]any, 2)
		errs := eachRank(2, func(rank int) error {
			defer func() { panics[rank] = recover() }()
			part := checkpoint.Part{Name: "broken", State: checkpoint.JSON(new(panicsWhenEncoded))}
			loop, err := j[rank].Resume(t.Context(), checkpoint.LoopOptions{}, part)
			if err != nil {
				return err
			}
			loop.Signal()
			for range loop.Steps(1000) {
				time.Sleep(time.Second)
			}
			return loop.Err()
		})
		require.Equal(t, []error{nil, nil}, errs)
		require.Equal(t, []any{"the trainer's own fault", "the trainer's own fault"}, panics)
	})
}
