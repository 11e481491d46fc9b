package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	"io"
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
	"github.com/ckpt/ckpt/trainstatus"
)

// outages are the ways in which a store goes down, as a client that retries sees them.
var outages = map[string]func(fsys fs.FS, isDown func() bool) fs.FS{
	"refusing": func(fsys fs.FS, isDown func() bool) fs.FS {
		return fs.Retry(failWhen(fsys, errUnplugged, func(fstest.Call) bool { return isDown() }), fs.RetryOptions{})
	},
	"silent": func(fsys fs.FS, isDown func() bool) fs.FS {
		view, _ := holdAt(fsys, func(fstest.Call) bool { return isDown() })
		return view
	},
	"taking data, and then failing": func(fsys fs.FS, isDown func() bool) fs.FS {
		return fs.Retry(failWhen(fsys, errUnplugged, func(call fstest.Call) bool {
			return isDown() && call.Phase == fstest.Midway && strings.Contains(call.Name, "/counter/")
		}), fs.RetryOptions{})
	},
}

// inEachOutage runs test in virtual time, on one rank and on two. views reach bucket unless isDown is set.
func inEachOutage(t *testing.T, test func(t *testing.T, bucket fs.FS, views []fs.FS, isDown *atomic.Bool)) {
	for name, outage := range outages {
		for _, ranks := range []int{1, 2} {
			t.Run(fmt.Sprintf("%s,ranks=%d", name, ranks), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					bucket, isDown := memfs.NewBucket(), new(atomic.Bool)
					test(t, bucket, slices.Repeat([]fs.FS{outage(bucket, isDown.Load)}, ranks), isDown)
				})
			})
		}
	}
}

// A drip is state whose file comes a byte a second, for half a minute.
type drip struct {
	counter
	isSlow bool
}

func (d *drip) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	return &checkpoint.Snapshot{Kind: "drip", Files: []checkpoint.File{{Name: "bytes", Write: func(ctx context.Context, w io.Writer) (err error) {
		for i := 0; i < 30 && d.isSlow && err == nil; i++ {
			time.Sleep(time.Second)
			_, err = w.Write([]byte{1})
		}
		return errors.Join(err, ctx.Err())
	}}}}, nil
}

func TestStepThatOutlastsTheGraceIsSaved(t *testing.T) {
	for _, ranks := range []int{1, 3} {
		withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
			j := startRanks(t, options, slices.Repeat([]fs.FS{fsys}, ranks)...)
			errs := trainTogether(t, j, checkpoint.LoopOptions{}, 9, time.Hour, func(loop *checkpoint.Loop, rank int, step int64) bool {
				if rank == ranks-1 && step == 1 {
					time.AfterFunc(time.Minute, loop.Signal)
				}
				return true
			})
			requireAllFail(t, errs, checkpoint.ErrStopped)
			require.EqualValues(t, 3, loadStep(t, fsys))
			j.mustStore(t, 4)
		})
	}
}

func TestSaveThatMovesBytesOnAnyRankOutlastsTheDeadline(t *testing.T) {
	for slowRank := range 2 {
		withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
			j := startRanks(t, options, fsys, fsys)
			require.NoError(t, errors.Join(eachRank(2, func(rank int) error {
				j[rank].SetStopDeadline(time.Now())
				parts := []checkpoint.Part{{Name: "drip", State: &drip{isSlow: rank == slowRank}}}
				pending, err := j[rank].Save(t.Context(), checkpoint.SaveRequest{Parts: parts, Last: true})
				if err == nil {
					_, err = pending.Wait(t.Context())
				}
				return err
			})...))
		})
	}
}

func TestGraceEndsAPeriodicSaveThatIsStuck(t *testing.T) {
	for _, async := range []bool{false, true} {
		inEachOutage(t, func(t *testing.T, bucket fs.FS, views []fs.FS, isDown *atomic.Bool) {
			j := startRanks(t, checkpoint.Options{}, views...)
			options := checkpoint.LoopOptions{EverySteps: 1, Async: async, MaxFailedSaves: 9}
			took := timeTaken(func() {
				errs := trainTogether(t, j, options, 2, time.Second, func(loop *checkpoint.Loop, _ int, step int64) bool {
					if step == 0 {
						isDown.Store(true)
						time.AfterFunc(3*time.Second, loop.Signal)
					}
					return true
				})
				for rank, err := range errs {
					require.ErrorContains(t, err, "grace period")
					_ = j[rank].Close() // which must not wait either
				}
			})
			require.GreaterOrEqual(t, took, 28*time.Second)
			require.Less(t, took, 45*time.Second)
			require.Empty(t, loadableSteps(t, bucket))
		})
	}
}

func TestDeadlineEndsAWaitForADeadRank(t *testing.T) {
	for alive := range 2 {
		withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
			tr := startRanks(t, options, fsys, fsys)[alive]
			time.AfterFunc(10*time.Second, func() { tr.SetStopDeadline(time.Now().Add(10 * time.Second)) })
			took := timeTaken(func() {
				_, err := tr.save(t.Context(), 1)
				require.ErrorIs(t, errors.Join(err, tr.Flush(t.Context())), context.DeadlineExceeded)
			})
			require.InDelta(t, 20, took.Seconds(), 2)
		})
	}
}

func TestSaverIsUsableAfterItGaveUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket, isDown := memfs.NewBucket(), new(atomic.Bool)
		j := startRanks(t, checkpoint.Options{}, outages["silent"](bucket, isDown.Load))
		j[0].SetStopDeadline(time.Now())
		isDown.Store(true)
		requireAllFail(t, j.save(t.Context(), 1), context.DeadlineExceeded)
		isDown.Store(false)
		j.mustStore(t, 2)
	})
}

func TestTrainingWithACacheGoesOnFromTheStartOfAnOutage(t *testing.T) {
	inEachOutage(t, func(t *testing.T, bucket fs.FS, views []fs.FS, isDown *atomic.Bool) {
		startRanks(t, checkpoint.Options{}, views...).mustStore(t, 1) // which the first save below tries to build on
		options := checkpoint.Options{CacheDir: t.TempDir(), Incremental: true}
		j := startRanks(t, options, views...)
		isDown.Store(true)
		for step := int64(2); step <= 8; step++ {
			require.Less(t, timeTaken(func() { j.mustSave(t, step) }), 11*time.Second, "step %d", step)
		}
		j.kill()
		isDown.Store(false)
		startRanks(t, options, views...).mustLoad(t, 8, 0)
	})
}

func TestLoneWritersCacheStaysBoundedFromTheStartOfAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		isDown, options := new(atomic.Bool), checkpoint.Options{CacheDir: t.TempDir()}
		j := startRanks(t, options, outages["refusing"](memfs.NewBucket(), isDown.Load))
		isDown.Store(true)
		for step := range int64(9) {
			require.Zero(t, timeTaken(func() { j.mustSave(t, step+1) }))
			time.Sleep(3 * time.Second)
		}
		require.Len(t, cachedFiles(t, options.CacheDir, "amount"), 3)
		require.ErrorIs(t, j[0].Lag().Err, errUnplugged)
	})
}

func TestLoopsLastSaveReachesTheCacheInAnOutage(t *testing.T) {
	for _, stepTime := range []time.Duration{70 * time.Millisecond, 40 * time.Second} {
		inEachOutage(t, func(t *testing.T, bucket fs.FS, views []fs.FS, isDown *atomic.Bool) {
			options := checkpoint.Options{CacheDir: t.TempDir(), CacheSize: 1, Deltas: true}
			j := startRanks(t, options, views...)
			// By the signal, ranks have all the saves that their caches take.
			errs := trainTogether(t, j, checkpoint.LoopOptions{EverySteps: 50}, 1000, stepTime, func(loop *checkpoint.Loop, rank int, step int64) bool {
				isDown.Store(true)
				if step == 210 {
					time.AfterFunc(time.Duration(1+rank*200)*time.Millisecond, loop.Signal)
				}
				return true
			})
			for _, err := range errs {
				require.Error(t, err)
				require.NotErrorIs(t, err, checkpoint.ErrStopped, "the store lacks the save")
			}
			last := j[0].value
			require.Greater(t, last, int64(211))
			j.kill()
			isDown.Store(false)
			startRanks(t, options, views...).mustLoad(t, last, 0)
		})
	}
}

func TestLastSaveIsUploadedFirst(t *testing.T) {
	const upload = time.Minute
	for name, test := range map[string]struct {
		deltas bool
		pause  time.Duration // before the last save
		stored []int64
	}{
		"it overtakes an upload":       {stored: []int64{1, 5}},
		"unless that is nearly done":   {pause: 50 * time.Second, stored: []int64{1, 2, 5}},
		"and never what it is made of": {deltas: true, stored: []int64{1, 2, 3, 4, 5}},
	} {
		for _, ranks := range []int{1, 2} {
			t.Run(name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					bucket := memfs.NewBucket()
					slow := fstest.Intercept(bucket, func(ctx context.Context, call fstest.Call) error {
						if writesData(call) {
							select {
							case <-time.After(upload):
							case <-ctx.Done():
							}
						}
						return ctx.Err()
					})
					j := startRanks(t, checkpoint.Options{CacheDir: t.TempDir(), CacheSize: 3, Deltas: test.deltas}, slices.Repeat([]fs.FS{slow}, ranks)...)
					j.mustStore(t, 1)
					j.mustSave(t, 2, 3, 4)
					time.Sleep(time.Second + test.pause)
					require.Less(t, timeTaken(func() {
						require.NoError(t, errors.Join(eachRank(ranks, func(rank int) error {
							j[rank].value = 5
							request := checkpoint.SaveRequest{Status: trainstatus.Status{Step: 5}, Parts: []checkpoint.Part{j[rank].part()}, Last: true}
							_, err := j[rank].Save(t.Context(), request)
							return err
						})...))
					}), time.Second, "it does not wait for room")
					require.NoError(t, j.flush(t.Context()))
					require.Equal(t, test.stored, loadableSteps(t, bucket))
				})
			})
		}
	}
}
