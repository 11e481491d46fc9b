package checkpoint_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
)

// watchSteps returns what a watch yields until it ends.
func watchSteps(ctx context.Context, fsys fs.FS, options checkpoint.WatchOptions) (steps []int64, _ error) {
	for info, err := range (checkpoint.Store{FS: fsys}).Watch(ctx, options) {
		if err != nil {
			return steps, err
		}
		steps = append(steps, info.Status.Step)
	}
	return steps, nil
}

func TestWatchYieldsEachCheckpointOnce(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		view, unplugged := pluggable(fsys)
		tr := mustOpen(t, fsys, checkpoint.Options{})
		tr.mustSave(t, 1, 2)
		wait := inBackground(func() ([]int64, error) {
			return watchSteps(t.Context(), view, checkpoint.WatchOptions{After: 1, Timeout: time.Hour})
		})
		time.Sleep(time.Minute)
		unplugged.Store(true)
		tr.mustSave(t, 3, 4, 5)
		mustRollBack(t, fsys, 4)
		for range 100 { // more restarts than a look tries numbers
			tr = mustOpen(t, fsys, checkpoint.Options{})
		}
		tr.mustSave(t, 6)
		time.Sleep(time.Minute)
		unplugged.Store(false)
		time.Sleep(time.Minute)
		tr.mustSave(t, 7)

		steps, err := wait()
		require.NoError(t, err)
		require.Equal(t, []int64{2, 3, 4, 6, 7}, steps)
	})
}

func TestWatchDoesNotTakeAnOutageForATimeout(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		view, unplugged := pluggable(fsys)
		unplugged.Store(true)
		_, err := watchSteps(t.Context(), view, checkpoint.WatchOptions{Timeout: time.Minute})
		require.ErrorIs(t, err, errUnplugged)

		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err = watchSteps(ctx, fsys, checkpoint.WatchOptions{})
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
}

// lateListing is a disk whose first listing of the root lacks checkpoint 2, as when 2 and 3
// are committed while a folder is read in the order of its hashes.
type lateListing struct {
	*memfs.Disk
	hasListed bool
}

func (d *lateListing) List(ctx context.Context, dir string) ([]fs.Entry, error) {
	entries, err := d.Disk.List(ctx, dir)
	if dir == "." && !d.hasListed {
		d.hasListed = true
		entries = slices.DeleteFunc(entries, func(entry fs.Entry) bool { return entry.Name == "ckpt-00000002" })
	}
	return entries, err
}

func TestWatchMissesNothingThatIsCommittedDuringAListing(t *testing.T) {
	disk := memfs.NewDisk()
	mustOpen(t, disk, checkpoint.Options{}).mustSave(t, 1, 2, 3)
	steps, err := watchSteps(t.Context(), &lateListing{Disk: disk}, checkpoint.WatchOptions{Timeout: time.Millisecond})
	require.NoError(t, err)
	require.Equal(t, []int64{1, 2, 3}, steps)
}

func TestWatchDoesNotTakeAPruneForATimeout(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		tr := mustOpen(t, fsys, keepLast(1))
		newest := tr.mustSave(t, 1)
		// The first look and the last each find their checkpoint replaced.
		slow := fstest.Intercept(fsys, func(_ context.Context, call fstest.Call) error {
			if newest.Number < 3 && call.Op == "Open" && call.Name == format.ManifestPath(newest.Number) {
				time.Sleep(time.Second)
				newest = tr.mustSave(t, newest.Number+1)
				require.NoError(t, tr.Flush(t.Context()))
			}
			return nil
		})
		steps, err := watchSteps(t.Context(), slow, checkpoint.WatchOptions{Timeout: time.Second})
		require.NoError(t, err)
		require.Equal(t, []int64{3}, steps)
	})
}
