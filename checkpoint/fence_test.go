package checkpoint_test

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
)

func TestNewerWriterFencesForGood(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		var wrote atomic.Bool
		old := mustOpen(t, fstest.Intercept(fsys, func(_ context.Context, call fstest.Call) error {
			if writesData(call) {
				wrote.Store(true)
			}
			return nil
		}), keepLast(1))
		old.mustSave(t, 1)
		wrote.Store(false)
		mustOpen(t, fsys, keepLast(1)).mustSave(t, 2, 3) // and prunes the claims in between
		for range 2 {
			_, err := old.save(t.Context(), 99)
			require.ErrorIs(t, err, checkpoint.ErrFenced)
		}
		require.False(t, wrote.Load(), "it found out only after writing a checkpoint's worth of data")
		require.Equal(t, []int64{3}, loadableSteps(t, fsys))
	})
}

func TestWriterPausedInMidSaveCannotCommit(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		finish := pauseSave(t, fsys, writesData)
		mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1) // which drops the tombstone
		require.ErrorIs(t, finish(), checkpoint.ErrFenced)
		require.Equal(t, []int64{1}, loadableSteps(t, fsys))
	})
}

// What a new writer resumes from is final, even if the old one was just about to publish.
func TestTakeoverAtEveryStorageCall(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		t.Run("alone", func(t *testing.T) { takeOverAtEveryCall(t, newFS, false) })
		t.Run("and prune", func(t *testing.T) { takeOverAtEveryCall(t, newFS, true) })
	})
}

func takeOverAtEveryCall(t *testing.T, newFS func() fs.FS, prune bool) {
	outcomes := map[int64]bool{}
	for n := int64(1); ; n++ {
		fsys := newFS()
		var callsLeft, resumed atomic.Int64
		old := mustOpen(t, withCountdown(fsys, &callsLeft, func() {
			_, err := openTrainer(t.Context(), fsys, checkpoint.Options{})
			assert.NoError(t, err)
			if prune {
				_, err = checkpoint.Store{FS: fsys}.Prune(t.Context(), checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{})
				assert.NoError(t, err)
			}
			info, err := load(t.Context(), fsys, checkpoint.Newest)
			assert.NoError(t, err)
			resumed.Store(info.Status.Step)
		}), checkpoint.Options{})
		old.mustSave(t, 1)

		callsLeft.Store(n)
		_, err := old.save(t.Context(), 2)
		if callsLeft.Load() > 0 {
			break
		}
		require.Equal(t, resumed.Load(), loadStep(t, fsys), "takeover at call %d", n)
		if resumed.Load() == 1 {
			require.ErrorIs(t, err, checkpoint.ErrFenced, "takeover at call %d", n)
		} else {
			require.NoError(t, err, "takeover at call %d", n)
		}
		outcomes[resumed.Load()] = true
	}
	require.Len(t, outcomes, 2, "takeovers must fall both before and after the commit")
}

func TestManifestThatLandsAfterItsDataIsSweptIsNoCommit(t *testing.T) {
	bucket := memfs.NewBucket()
	finish := pauseSave(t, bucket, publishes(1, fstest.Before))
	mustOpen(t, bucket, checkpoint.Options{}).mustSave(t, 1)
	require.ErrorIs(t, finish(), checkpoint.ErrFenced)
	require.EqualValues(t, 1, loadStep(t, bucket))
}

func TestFailedSaveDoesNotLetAWriterOvertakeANewerOne(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		var down atomic.Bool
		old := mustOpen(t, failWhen(fsys, errInjected, func(call fstest.Call) bool {
			return down.Load() && call.Phase == fstest.Before
		}), checkpoint.Options{})
		old.mustSave(t, 1)
		down.Store(true)
		_, err := old.save(t.Context(), 98) // uses up number 2 without claiming it
		require.ErrorIs(t, err, errInjected)
		down.Store(false)

		newer := mustOpen(t, fsys, checkpoint.Options{})
		_, err = old.save(t.Context(), 99)
		require.ErrorIs(t, err, checkpoint.ErrFenced)
		newer.mustSave(t, 2)
		require.Equal(t, []int64{1, 2}, loadableSteps(t, fsys))
	})
}

func TestCheckpointCopiedInByHandIsNotOverwritten(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		backup, fsys := newFS(), newFS()
		mustOpen(t, backup, checkpoint.Options{}).mustSave(t, 10, 20)
		tr := mustOpen(t, fsys, checkpoint.Options{})
		tr.mustSave(t, 1)
		require.NoError(t, fs.Copy(t.Context(), backup, "ckpt-00000002", fsys, "ckpt-00000002"))
		_, err := tr.save(t.Context(), 2)
		require.ErrorIs(t, err, checkpoint.ErrFenced)
		require.Equal(t, []int64{1, 20}, loadableSteps(t, fsys))
	})
}

func TestStoreThatOverwritesIsRefused(t *testing.T) {
	bucket := memfs.NewBucket()
	_, err := openTrainer(t.Context(), fstest.Intercept(bucket, func(ctx context.Context, call fstest.Call) error {
		if call.Op == "Create" && call.Phase == fstest.Before {
			return bucket.Remove(ctx, call.Name)
		}
		return nil
	}), checkpoint.Options{})
	require.ErrorContains(t, err, "ignores conditional creates")
}

// A carelessBucket looks for a name and then writes it, as SeaweedFS did before 4.18.
type carelessBucket struct{ fs.FS }

func (b carelessBucket) Create(ctx context.Context, name string, size int64, write func(io.Writer) error) error {
	if taken, err := fs.Exists(ctx, b.FS, name); taken || err != nil {
		return cmp.Or(err, fs.ErrExist)
	}
	time.Sleep(time.Millisecond)
	if err := b.FS.Create(ctx, name, size, write); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func TestStoreThatLetsRacingWritersWinIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, err := openTrainer(t.Context(), carelessBucket{memfs.NewBucket()}, checkpoint.Options{})
		require.ErrorContains(t, err, "when they race")
	})
}
