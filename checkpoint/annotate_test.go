package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

var bestOne = checkpoint.Policy{Best: 1, BestBy: "loss"}

func score(t *testing.T, fsys fs.FS, number int64, loss float64) error {
	_, err := checkpoint.Store{FS: fsys}.Annotate(t.Context(), number, trainstatus.Metrics{"loss": loss}, nil)
	return err
}

func TestWriterKeepsTheBestByScoresThatComeLater(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		keep := bestOne
		keep.Unscored = 2
		tr := mustOpen(t, fsys, checkpoint.Options{Keep: keep})
		tr.mustSave(t, 1, 2)
		require.NoError(t, errors.Join(score(t, fsys, 1, 0.5), score(t, fsys, 2, 0.7)))
		tr.mustSave(t, 3, 4, 5)
		require.Equal(t, []int64{1, 4, 5}, loadableSteps(t, fsys))
		require.ErrorIs(t, score(t, fsys, 3, 0.1), checkpoint.ErrNoCheckpoint)

		require.NoError(t, errors.Join(score(t, fsys, 4, 0.6), score(t, fsys, 1, 0.9)))
		tr.mustSave(t, 6)
		require.Equal(t, []int64{4, 5, 6}, loadableSteps(t, fsys))
		require.Len(t, allFiles(t, fsys, ".ckpt/annotations"), 1)

		loaded, err := load(t.Context(), fsys, 4)
		require.NoError(t, err)
		require.Empty(t, loaded.Status.Metrics, "a resumed trainer would pass the score on")
	})
}

func TestRacingEvaluatorsLoseNoAnnotation(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		const evaluators = 6
		store := checkpoint.Store{FS: fsys}
		mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1)
		require.NoError(t, errors.Join(eachRank(evaluators, func(i int) error {
			_, err := store.Annotate(t.Context(), 1, nil, map[string]string{fmt.Sprint("judge", i): "yes"})
			return err
		})...))
		c, err := store.Inspect(t.Context(), 1)
		require.NoError(t, err)
		require.Len(t, c.Info.Status.Labels, evaluators)
	})
}

func TestAnnotationRacesAPrune(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		outcomes := map[bool]bool{}
		racePruneAtEveryCall(t, newFS, bestOne, func(fsys fs.FS) {
			mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1, 2)
			require.NoError(t, score(t, fsys, 2, 0.5))
		}, func(fsys fs.FS) (check func()) {
			err := score(t, fsys, 1, 0.1)
			outcomes[err == nil] = true
			return func() {
				if err == nil {
					require.Equal(t, []int64{1, 2}, loadableSteps(t, fsys), "the best one is lost")
				} else {
					require.ErrorIs(t, err, checkpoint.ErrNoCheckpoint)
				}
			}
		})
		require.Len(t, outcomes, 2)
	})
}

func TestAPoorScoreMayCostACheckpointBeforeAnnotateReturns(t *testing.T) {
	disk, keep := memfs.NewDisk(), bestOne
	keep.Unscored = 5
	mustOpen(t, disk, checkpoint.Options{}).mustSave(t, 1, 2, 3)
	require.NoError(t, score(t, disk, 1, 0.1))
	view := fstest.Intercept(disk, func(ctx context.Context, _ fstest.Call) error {
		_, err := checkpoint.Store{FS: disk}.Prune(ctx, keep, checkpoint.PruneOptions{})
		return err
	})
	require.ErrorIs(t, score(t, view, 2, 0.9), checkpoint.ErrNoCheckpoint)
	require.NoError(t, score(t, view, 3, 0.05))
	require.Equal(t, []int64{3}, loadableSteps(t, disk))
}

func TestCheckpointWithADamagedOrMissingAnnotationStays(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		for _, isMissing := range []bool{false, true} {
			fsys := newFS()
			mustOpen(t, fsys, checkpoint.Options{Deltas: true, MaxChain: 1}).mustSave(t, 1, 2, 3, 4, 5)
			require.NoError(t, score(t, fsys, 2, 0.1))
			record := allFiles(t, fsys, ".ckpt/annotations")[0]
			_, err := checkpoint.Store{FS: fsys}.Annotate(t.Context(), 2, nil, map[string]string{"judge": "yes"})
			require.NoError(t, errors.Join(err, score(t, fsys, 5, 0.5)))
			if isMissing {
				require.NoError(t, fsys.Remove(t.Context(), record))
			} else {
				rewrite(t, fsys, record, flip)
			}
			mustPrune(t, fsys, bestOne)
			require.Equal(t, []int64{1, 2, 5}, loadableSteps(t, fsys), "2 may be the best, and builds on 1")
		}
	})
}
