package checkpoint_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
)

func wipeRoot(t *testing.T, fsys fs.FS) { require.NoError(t, fsys.Remove(t.Context(), ".")) }

// wipeAfterCall returns a view of fsys that, once armed, empties it after the nth call
// that matches, and then runs then.
func wipeAfterCall(t *testing.T, fsys fs.FS, n int64, match func(fstest.Call) bool, then func()) (view fs.FS, arm func()) {
	var callsLeft atomic.Int64
	return fstest.Intercept(fsys, func(_ context.Context, call fstest.Call) error {
		if call.Phase == fstest.After && match(call) && callsLeft.Add(-1) == 0 {
			wipeRoot(t, fsys)
			then()
		}
		return nil
	}), func() { callsLeft.Store(n) }
}

func changesTheStore(call fstest.Call) bool {
	return slices.Contains([]string{"Create", "Remove", "Rename", "Mkdir"}, call.Op)
}

func TestEmptiedRootFencesItsWriter(t *testing.T) {
	withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
		for oldSaves := range 3 {
			for newSaves := range 3 {
				wipeRoot(t, fsys)
				pruning := options
				pruning.Keep.Last = 1
				old := startRanks(t, pruning, fsys)
				old.mustStore(t, []int64{1, 2}[:oldSaves]...)
				wipeRoot(t, fsys)
				successor, steps := startRanks(t, options, fsys), []int64{100, 101, 102}
				successor.mustStore(t, steps[:newSaves]...)

				require.ErrorIs(t, errors.Join(old.save(t.Context(), 3)[0], old.flush(t.Context())), checkpoint.ErrFenced)
				successor.mustStore(t, steps[newSaves:]...)
				require.Equal(t, steps, loadableSteps(t, fsys), "after %d old saves and %d new", oldSaves, newSaves)
			}
		}
	})
}

func TestEmptiedRootIsNotWrittenToAgain(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		tr := startAlone(t, fsys, checkpoint.Options{})
		tr.mustSave(t, 1)
		wipeRoot(t, fsys)
		_, err := tr.save(t.Context(), 2)
		require.ErrorIs(t, err, checkpoint.ErrFenced)
		require.ErrorContains(t, err, "emptied")
		require.Empty(t, loadableSteps(t, fsys))
	})
}

func TestWipeAfterEveryChangeOfASave(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		steps := []int64{100, 101, 102, 103}
		for newSaves := range len(steps) {
			for n := int64(1); ; n++ {
				fsys := newFS()
				var successor *trainer
				view, arm := wipeAfterCall(t, fsys, n, changesTheStore, func() {
					successor = mustOpen(t, fsys, checkpoint.Options{})
					successor.mustSave(t, steps[:newSaves]...)
				})
				old := mustOpen(t, view, keepLast(1))
				old.mustSave(t, 1)
				arm()
				_, _ = old.save(t.Context(), 2) // it may have landed before the wipe
				if successor == nil {
					break
				}
				_, err := old.save(t.Context(), 3)
				require.ErrorIs(t, err, checkpoint.ErrFenced, "call %d", n)
				successor.mustSave(t, steps[newSaves:]...)
				require.Equal(t, steps, loadableSteps(t, fsys), "call %d, %d new saves", n, newSaves)
			}
		}
	})
}

func TestRequestThatLandsInAnEmptiedBucketIsWithdrawn(t *testing.T) {
	for _, name := range []string{".ckpt/claims/00000002/record.json", "ckpt-00000002/manifest.json"} {
		bucket := memfs.NewBucket()
		slow, gate := holdAt(bucket, func(c fstest.Call) bool { return c == fstest.Call{Op: "Create", Name: name} })
		old := mustOpen(t, slow, checkpoint.Options{})
		old.mustSave(t, 1)
		wait := inBackground(func() (checkpoint.Info, error) { return old.save(t.Context(), 2) })
		<-gate.reached
		wipeRoot(t, bucket)
		successor := mustOpen(t, bucket, checkpoint.Options{})
		close(gate.opened)
		_, err := wait()
		require.ErrorIs(t, err, checkpoint.ErrFenced, name)
		successor.mustSave(t, 100, 101)
		require.Equal(t, []int64{100, 101}, loadableSteps(t, bucket), name)
	}
}

func TestWipeAfterEveryChangeOfAPrune(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		for n, wiped := int64(1), true; wiped; n++ {
			fsys := newFS()
			mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1, 2, 3)
			wiped = false
			view, arm := wipeAfterCall(t, fsys, n, changesTheStore, func() {
				wiped = true
				mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 100, 101, 102)
			})
			arm()
			_, _ = checkpoint.Store{FS: view}.Prune(t.Context(), checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{})
			if wiped {
				require.Equal(t, []int64{100, 101, 102}, loadableSteps(t, fsys), "call %d", n)
			}
		}
	})
}

func TestCacheOfAnEmptiedRootIsNotRecovered(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir()}
		strand(t, fsys, options, nil, []int64{1, 2})
		wipeRoot(t, fsys)
		for range 3 { // until the claims are past the old writer's
			tr := startAlone(t, fsys, options)
			info, err := tr.LoadCheckpoint(t.Context(), tr.part())
			require.ErrorIs(t, err, checkpoint.ErrNoCheckpoint)
			require.Empty(t, info.Skipped)
		}
	})
}

func TestRootsOfOneNameShareACacheFolder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		here, there := memfs.NewBucket(), memfs.NewBucket()
		require.Equal(t, here.String(), there.String())
		var log logbook
		options := checkpoint.Options{CacheDir: t.TempDir(), Logger: log.logger()}
		strand(t, here, options, []int64{1}, []int64{2, 3})
		for _, step := range []int64{100, 101, 102} {
			startRanks(t, options, there).mustStore(t, step)
		}
		require.Contains(t, log.take(), "another root of this name")
		require.Equal(t, []int64{100, 101, 102}, loadableSteps(t, there))
		startRanks(t, options, here).mustLoad(t, 3, 0)
	})
}

func TestFencedWriterSparesASharedCache(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir(), CacheSize: 1}
		oldView, oldUnplugged := pluggable(fsys)
		old := startRanks(t, options, oldView)
		old.mustStore(t, 1)
		oldUnplugged.Store(true) // so the store cannot tell it that it is fenced

		view, unplugged := pluggable(fsys)
		successor := startRanks(t, options, view)
		unplugged.Store(true)
		successor.mustSave(t, 100)
		for step := range int64(3) {
			require.ErrorIs(t, old.save(t.Context(), 2+step)[0], checkpoint.ErrFenced)
		}
		old.kill()
		successor.kill()
		startRanks(t, options, fsys).mustLoad(t, 100, 0)
		require.Equal(t, []int64{1, 100}, loadableSteps(t, fsys))
	})
}

func TestWriterFencedInMidSaveEvictsNothingOfItsSuccessor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket, dir := memfs.NewBucket(), t.TempDir()
		var isSilent atomic.Bool
		silent, _ := holdAt(bucket, func(fstest.Call) bool { return isSilent.Load() })
		old := startRanks(t, checkpoint.Options{CacheDir: dir, CacheSize: 1}, silent, silent)
		isSilent.Store(true)
		wait := inBackground(func() (checkpoint.Info, error) { return old[0].save(t.Context(), 1) })
		synctest.Wait() // its files are cached, and it waits to hear of rank 1's

		options := checkpoint.Options{CacheDir: dir, Deltas: true}
		view, _ := holdAt(bucket, writesData)
		successor := startRanks(t, options, view)
		successor.mustSave(t, 100, 101)
		_, _ = wait()
		successor.kill()
		startRanks(t, options, bucket).mustLoad(t, 101, 0)
	})
}

func TestClaimedSaveIsRecoveredAfterARestartElsewhere(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir()}
		strand(t, fsys, options, []int64{1}, []int64{2})
		startRanks(t, checkpoint.Options{}, fsys).mustLoad(t, 1, 1)
		startRanks(t, options, fsys).mustLoad(t, 2, 0)
	})
}

func TestWhatAFencedWriterCachedIsNotRecovered(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir()}
		view, unplugged := pluggable(fsys)
		old := startRanks(t, options, view)
		old.mustStore(t, 1)
		unplugged.Store(true)
		startRanks(t, checkpoint.Options{}, fsys) // on another machine
		old.mustSave(t, 2)
		old.kill()
		startRanks(t, options, fsys).mustLoad(t, 1, 1)
	})
}

func TestRestartWithoutTheCacheIsTold(t *testing.T) {
	withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
		var log logbook
		options.Logger = log.logger()
		tidy := startRanks(t, checkpoint.Options{CacheDir: t.TempDir()}, fsys)
		tidy.mustSave(t, 1)
		require.NoError(t, tidy[0].Close())
		startRanks(t, checkpoint.Options{}, fsys).mustLoad(t, 1, 0)

		strand(t, fsys, checkpoint.Options{CacheDir: t.TempDir()}, nil, []int64{2})
		var j job
		for range 2 {
			j = startRanks(t, options, fsys, fsys)
			j.mustLoad(t, 1, 1)
			require.Contains(t, log.take(), "its cache is not here")
		}
		j.mustStore(t, 3)
		j.mustLoad(t, 3, 0)
		startRanks(t, options, fsys, fsys).mustLoad(t, 3, 0)
	})
}

func TestWriterFencedWhileItOpensIsNotResumedFrom(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		startRanks(t, checkpoint.Options{}, fsys).mustStore(t, 1)
		fence := sync.OnceFunc(func() { startRanks(t, checkpoint.Options{}, fsys) })
		view := fstest.Intercept(fsys, func(_ context.Context, call fstest.Call) error {
			if call.Op == "Create" && strings.HasPrefix(call.Name, ".ckpt/caches/") {
				fence()
			}
			return nil
		})
		options := checkpoint.Options{CacheDir: t.TempDir()}
		if old, err := openTrainer(t.Context(), view, options); err == nil {
			_, _ = old.save(t.Context(), 2)
			require.ErrorIs(t, old.Close(), checkpoint.ErrFenced)
		}
		startRanks(t, options, fsys)
		require.Equal(t, []int64{1}, loadableSteps(t, fsys))
	})
}

func TestWriterFencedByACopyIsNotResumedFrom(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir()}
		old := startRanks(t, options, fsys)
		old.mustStore(t, 1)
		source := memfs.NewDisk()
		startRanks(t, checkpoint.Options{}, source).mustStore(t, 100)
		_, err := checkpoint.Store{FS: source}.CopyTo(t.Context(), failWhen(fsys, errInjected, func(call fstest.Call) bool {
			return call.Op == "Create" && strings.HasSuffix(call.Name, "manifest.json")
		}), 1)
		require.ErrorIs(t, err, errInjected)
		old.mustSave(t, 2)
		require.ErrorIs(t, old.flush(t.Context()), checkpoint.ErrFenced)
		old.kill()
		startRanks(t, options, fsys)
		require.Equal(t, []int64{1}, loadableSteps(t, fsys))
	})
}

// If the root came back, a trainer that had started afresh would prune all that it holds.
func TestRootThatVanishesBeforeALoadIsNotAFirstRun(t *testing.T) {
	root := filepath.Join(t.TempDir(), "root")
	mustOpen(t, fs.Local(root), checkpoint.Options{}).mustSave(t, 1)
	tr := mustOpen(t, fs.Local(root), keepLast(1))
	require.NoError(t, os.Rename(root, root+".away"))
	_, err := tr.LoadCheckpoint(t.Context(), tr.part())
	require.ErrorIs(t, err, checkpoint.ErrFenced)
	require.NotErrorIs(t, err, checkpoint.ErrNoCheckpoint)
}

func TestCheckpointsFolderIsNoRoot(t *testing.T) {
	root := t.TempDir()
	mustOpen(t, fs.Local(root), checkpoint.Options{}).mustSave(t, 1)
	folder := filepath.Join(root, "ckpt-00000001")
	_, err := checkpoint.Open(t.Context(), fs.Local(folder), checkpoint.Options{})
	require.ErrorContains(t, err, "the root is the folder above it")
	require.NoDirExists(t, filepath.Join(folder, ".ckpt"))

	alike := fs.Local(filepath.Join(t.TempDir(), "ckpt-00000001"))
	mustOpen(t, alike, checkpoint.Options{}).mustSave(t, 1)
	require.NoError(t, fs.Touch(t.Context(), alike, "manifest.json"))
	mustOpen(t, alike, checkpoint.Options{}).mustSave(t, 2)
}
