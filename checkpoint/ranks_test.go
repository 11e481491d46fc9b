package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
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
	"github.com/ckpt/ckpt/trainstatus"
)

// A job is the ranks of one launch.
type job []*trainer

func eachRank(count int, work func(rank int) error) []error {
	errs := make([]error, count)
	var ranks sync.WaitGroup
	for rank := range count {
		ranks.Go(func() { errs[rank] = work(rank) })
	}
	ranks.Wait()
	return errs
}

func requireAllFail(t *testing.T, errs []error, want error) {
	t.Helper()
	for rank, err := range errs {
		require.ErrorIs(t, err, want, "rank %d", rank)
	}
}

func rankOptions(options checkpoint.Options, launch string, rank, worldSize int) checkpoint.Options {
	options.Ranks = checkpoint.Ranks{Rank: rank, WorldSize: worldSize, Launch: launch, Timeout: time.Minute}
	return options
}

func launch(t *testing.T, fsys fs.FS, id string, worldSize int, options checkpoint.Options) job {
	t.Helper()
	return launchOn(t, id, options, slices.Repeat([]fs.FS{fsys}, worldSize))
}

func launchOn(t *testing.T, id string, options checkpoint.Options, views []fs.FS) job {
	t.Helper()
	j := make(job, len(views))
	require.NoError(t, errors.Join(eachRank(len(j), func(rank int) (err error) {
		j[rank], err = openTrainer(t.Context(), views[rank], rankOptions(options, id, rank, len(j)))
		return err
	})...))
	return j
}

func (j job) save(ctx context.Context, step int64) []error {
	return eachRank(len(j), func(rank int) error {
		_, err := j[rank].save(ctx, step)
		return err
	})
}

func (j job) mustSave(t *testing.T, steps ...int64) {
	t.Helper()
	for _, step := range steps {
		require.NoError(t, errors.Join(j.save(t.Context(), step)...))
	}
}

func (j job) mustLoad(t *testing.T, step int64, skipped int) {
	t.Helper()
	require.NoError(t, errors.Join(eachRank(len(j), func(rank int) error {
		info, err := j[rank].LoadCheckpoint(t.Context(), j[rank].part())
		if err == nil && (j[rank].value != step || info.Status.Step != step || len(info.Skipped) != skipped) {
			return fmt.Errorf("rank %d loaded %d and skipped %v", rank, j[rank].value, info.Skipped)
		}
		return err
	})...))
}

func TestRanksCommitAndFallBackTogether(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		launch(t, fsys, "a/b:c", 3, checkpoint.Options{Deltas: true, Incremental: true}).mustSave(t, 1, 2, 30)
		rewrite(t, fsys, "ckpt-00000003/counter/rank-00002/amount%packed", flip)
		j := launch(t, fsys, "second", 3, keepLast(1))
		j.mustLoad(t, 2, 1)
		j.mustSave(t, 4)
		require.Equal(t, []int64{4}, loadableSteps(t, fsys))
		for _, name := range allFiles(t, fsys, ".ckpt") {
			require.NotRegexp(t, "launches/a|rounds/00000001|commits/0/", name)
		}
	})
}

func TestMissingRankIsNamed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := memfs.NewDisk()
		for _, err := range eachRank(2, func(rank int) error {
			_, err := openTrainer(t.Context(), disk, rankOptions(checkpoint.Options{}, "short", rank, 3))
			return err
		}) {
			require.ErrorContains(t, err, "waited 1m0s for rank 2:")
		}

		j := launch(t, disk, "whole", 3, checkpoint.Options{})
		_, err := j[0].save(t.Context(), 1)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorContains(t, err, "rank 1, rank 2")
		for _, err := range j[1:].save(t.Context(), 1) {
			require.ErrorContains(t, err, "rank 1, rank 2", "latecomers learn that the save is over")
		}
		j.mustSave(t, 2)
		for _, err := range j[1:].save(t.Context(), 3) {
			require.ErrorContains(t, err, "for rank 0:")
		}
		require.Equal(t, []int64{2}, loadableSteps(t, disk))
	})
}

func TestRanksMustAgree(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := memfs.NewDisk()
		j := launch(t, disk, "once", 2, checkpoint.Options{})
		for _, err := range eachRank(2, func(rank int) error {
			_, err := j[rank].save(t.Context(), int64(rank))
			return err
		}) {
			require.ErrorContains(t, err, "rank 1 is saving step 1")
		}
		_, err := openTrainer(t.Context(), disk, rankOptions(checkpoint.Options{}, "once", 1, 2))
		require.ErrorContains(t, err, "needs a new launch ID")

		launch(t, disk, "newer", 2, checkpoint.Options{}).mustSave(t, 5)
		requireAllFail(t, j.save(t.Context(), 6), checkpoint.ErrFenced)
		require.Equal(t, []int64{5}, loadableSteps(t, disk))
	})
}

func TestAnyRankDiesAtAnyCall(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		for victim := range 2 {
			for n, struck := int64(1), true; struck; n += testenv.Stride() {
				synctest.Test(t, func(t *testing.T) {
					fsys := newFS()
					launch(t, fsys, "first", 2, keepLast(1)).mustSave(t, 100)
					var calls, acknowledged atomic.Int64
					eachRank(2, func(rank int) error {
						mortal := failWhen(fsys, errInjected, func(fstest.Call) bool { return rank == victim && calls.Add(1) >= n })
						tr, err := openTrainer(t.Context(), mortal, rankOptions(keepLast(1), "second", rank, 2))
						if err == nil {
							_, err = tr.save(t.Context(), 200)
						}
						if err == nil {
							acknowledged.Store(200)
						}
						return nil
					})
					step := loadStep(t, fsys)
					require.GreaterOrEqual(t, step, acknowledged.Load())
					launch(t, fsys, "third", 2, keepLast(1)).mustLoad(t, step, 0)
					struck = calls.Load() >= n
				})
			}
		}
	})
}

func countCalls(fsys fs.FS, calls *atomic.Int64) fs.FS {
	return failWhen(fsys, nil, func(c fstest.Call) bool { return c.Phase == fstest.Before && calls.Add(1) < 0 })
}

func TestCallsGrowLinearlyWithRanks(t *testing.T) {
	callsPerRank := func(worldSize int) (perRank float64) {
		synctest.Test(t, func(t *testing.T) {
			var calls atomic.Int64
			j := launch(t, countCalls(memfs.NewBucket(), &calls), "id", worldSize, keepLast(1))
			calls.Store(0)
			j.mustSave(t, 1)
			perRank = float64(calls.Load()) / float64(worldSize)
		})
		return perRank
	}
	few, many := callsPerRank(16), callsPerRank(256)
	t.Logf("storage calls per rank: %.1f with 16 ranks, %.1f with 256", few, many)
	require.Less(t, many, few*1.25)
}

func TestPollingBacksOffForASlowRank(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int64
		disk := memfs.NewDisk()
		slow, gate := holdAt(countCalls(disk, &calls), func(c fstest.Call) bool { return writesData(c) && strings.Contains(c.Name, "rank-00002") })
		j := launch(t, slow, "id", 3, checkpoint.Options{})
		wait := inBackground(func() (any, error) { return nil, errors.Join(j.save(t.Context(), 1)...) })
		time.Sleep(10 * time.Second)
		before := calls.Load()
		time.Sleep(40 * time.Second)
		require.Less(t, calls.Load()-before, int64(2*40*1.5), "about one call a second for each waiting rank")
		require.Empty(t, loadableSteps(t, disk))
		close(gate.opened)
		_, err := wait()
		require.NoError(t, err)
	})
}

func TestRankOutsideTheWorldIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := memfs.NewDisk()
		launch(t, disk, "id", 2, checkpoint.Options{})
		_, err := openTrainer(t.Context(), disk, rankOptions(checkpoint.Options{}, "id", 2, 3))
		require.ErrorContains(t, err, "rank 2 has world size 3")
	})
}

func TestOneRanksMistakeDoesNotPutItOutOfStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := launch(t, memfs.NewDisk(), "id", 2, checkpoint.Options{Deltas: true})
		j.mustSave(t, 1)
		for _, err := range eachRank(2, func(rank int) error {
			part := checkpoint.Part{Name: []string{"counter", "../bad"}[rank], State: &j[rank].counter}
			_, saveErr := j[rank].SaveCheckpoint(t.Context(), trainstatus.Status{}, part)
			_, loadErr := j[rank].LoadCheckpoint(t.Context(), part)
			return errors.Join(saveErr, loadErr)
		}) {
			require.Equal(t, 2, strings.Count(err.Error(), "invalid part name"), err)
		}
		j.mustSave(t, 5)
		j.mustLoad(t, 5, 0)
	})
}
