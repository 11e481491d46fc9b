package checkpoint_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

func cachedFiles(t *testing.T, dir, name string) []string {
	names, err := filepath.Glob(filepath.Join(dir, "*", "*", "*", "counter", name))
	require.NoError(t, err)
	return names
}

// strand leaves saves in the cache whose uploads were cut short.
func strand(t *testing.T, fsys fs.FS, options checkpoint.Options, uploaded, stranded []int64) {
	var stalled atomic.Bool
	slow, gate := holdAt(fsys, func(c fstest.Call) bool { return stalled.Load() && writesData(c) && strings.Contains(c.Name, "frozen") })
	tr := mustOpen(t, slow, options)
	tr.mustSave(t, uploaded...)
	require.NoError(t, tr.Flush(t.Context()))
	stalled.Store(true)
	require.True(t, tr.mustSave(t, stranded...).Uploading)
	<-gate.reached
	tr.Abort()
	require.Error(t, tr.Close())
}

func TestRestartUploadsWhatTheCacheHolds(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir(), Deltas: true, Incremental: true}
		strand(t, fsys, options, []int64{1, 2}, []int64{3, 4})
		require.Equal(t, []int64{1, 2}, loadableSteps(t, fsys))
		for range 2 {
			mustOpen(t, fsys, options)
			require.Equal(t, []int64{1, 2, 3, 4}, loadableSteps(t, fsys))
		}
	})
}

func TestRecoverySurvivesAFaultAtEveryCall(t *testing.T) {
	for n, struck := int64(1), true; struck; n += 5 {
		bucket := memfs.NewBucket()
		options := checkpoint.Options{CacheDir: t.TempDir(), Deltas: true}
		strand(t, bucket, options, []int64{1}, []int64{2, 3})
		var calls atomic.Int64
		_, _ = openTrainer(t.Context(), failWhen(bucket, errInjected, func(fstest.Call) bool { return calls.Add(1) >= n }), options)
		mustOpen(t, bucket, options)
		require.Equal(t, []int64{1, 2, 3}, loadableSteps(t, bucket), "fault %d", n)
		struck = calls.Load() >= n
	}
}

func TestCacheNeverOverridesTheStore(t *testing.T) {
	bucket := memfs.NewBucket()
	options := checkpoint.Options{CacheDir: t.TempDir(), CacheSize: 4}
	strand(t, bucket, options, []int64{1}, []int64{2, 3, 4})
	mustOpen(t, bucket, checkpoint.Options{}).mustSave(t, 50) // on another machine
	tr := mustOpen(t, bucket, options)
	require.Equal(t, []int64{1, 50}, loadableSteps(t, bucket))

	deleted := tr.mustSave(t, 51)
	require.NoError(t, tr.Close())
	require.NoError(t, bucket.Remove(t.Context(), filepath.Base(deleted.Path)))
	mustOpen(t, bucket, options)
	require.Equal(t, []int64{1, 50}, loadableSteps(t, bucket), "what was deleted on purpose stays deleted")

	options.CacheDir = t.TempDir()
	require.NoError(t, bucket.Remove(t.Context(), "."))
	strand(t, bucket, options, nil, []int64{1})
	require.NoError(t, bucket.Remove(t.Context(), "."))
	mustOpen(t, bucket, options)
	require.Empty(t, loadableSteps(t, bucket), "an emptied root starts afresh")
}

func TestRanksRecoverOnlyWhatAllHave(t *testing.T) {
	bucket := memfs.NewBucket()
	options := checkpoint.Options{CacheDir: t.TempDir()}
	slow, _ := holdAt(bucket, writesData)
	j := launch(t, slow, "first", 2, options)
	j.mustSave(t, 1)
	j[0].mustSave(t, 2)
	j.kill()
	launch(t, bucket, "second", 2, options).mustLoad(t, 1, 0)
}

func TestCacheIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket, dir := memfs.NewBucket(), t.TempDir()
		slow, gate := holdAt(bucket, writesData)
		tr := mustOpen(t, slow, checkpoint.Options{CacheDir: dir})
		tr.mustSave(t, 1, 2)
		third := inBackground(func() (checkpoint.Info, error) { return tr.save(t.Context(), 3) })
		synctest.Wait()
		require.EqualValues(t, 2, tr.captured, "the third save waits for an upload")
		close(gate.opened)
		_, err := third()
		require.NoError(t, errors.Join(err, tr.Close()))
		require.Equal(t, []int64{1, 2, 3}, loadableSteps(t, bucket))
		require.Len(t, cachedFiles(t, dir, "amount"), 2)
	})
}

func TestLoadPrefersASoundCachedCopy(t *testing.T) {
	var reads atomic.Int64
	dir := t.TempDir()
	tr := mustOpen(t, failWhen(memfs.NewBucket(), nil, func(c fstest.Call) bool {
		return c.Op == "Open" && c.Phase == fstest.Before && strings.Contains(c.Name, "/counter/") && reads.Add(1) < 0
	}), checkpoint.Options{CacheDir: dir})
	tr.mustSave(t, 7)
	for wantReads := range int64(2) {
		tr.value = 0
		info, err := tr.LoadCheckpoint(t.Context(), tr.part())
		require.NoError(t, err)
		require.Empty(t, info.Skipped)
		require.EqualValues(t, 7, tr.value)
		require.Equal(t, wantReads, reads.Load())
		require.NoError(t, os.WriteFile(cachedFiles(t, dir, "amount")[0], []byte("8"), 0o666))
	}
}

func TestCachePathThatIsAFile(t *testing.T) {
	bucket, dir := memfs.NewBucket(), filepath.Join(t.TempDir(), "cache")
	tr := mustOpen(t, bucket, checkpoint.Options{CacheDir: dir})
	tr.mustSave(t, 1)
	require.NoError(t, errors.Join(tr.Flush(t.Context()), os.RemoveAll(dir), os.WriteFile(dir, []byte("mine"), 0o666)))
	before := allFiles(t, bucket, ".")

	_, saveErr := tr.save(t.Context(), 2)
	_, loadErr := tr.LoadCheckpoint(t.Context(), tr.part())
	_, openErr := openTrainer(t.Context(), bucket, checkpoint.Options{CacheDir: dir})
	for _, err := range []error{saveErr, loadErr, openErr} {
		require.ErrorIs(t, err, syscall.ENOTDIR)
		require.ErrorContains(t, err, "cache")
	}
	require.EqualValues(t, 2, tr.value)
	require.Equal(t, before, allFiles(t, bucket, "."))
}

func TestRecoveryPassesADamagedManifest(t *testing.T) {
	disk, options := memfs.NewDisk(), checkpoint.Options{CacheDir: t.TempDir()}
	mustOpen(t, disk, checkpoint.Options{}).mustSave(t, 1, 2)
	rewrite(t, disk, "ckpt-00000002/manifest.json", flip)
	strand(t, disk, options, nil, []int64{3})
	mustOpen(t, disk, options)
	require.EqualValues(t, 3, loadStep(t, disk))
}

func TestRelativeRootsDoNotShareACache(t *testing.T) {
	first, options := t.TempDir(), checkpoint.Options{CacheDir: t.TempDir()}
	t.Chdir(first)
	strand(t, fs.Local("root"), options, nil, []int64{1})
	t.Chdir(t.TempDir())
	mustOpen(t, fs.Local("root"), options)
	t.Chdir(first)
	mustOpen(t, fs.Local("root"), options)
	require.EqualValues(t, 1, loadStep(t, fs.Local("root")))
}

func TestDeltaIsNotUploadedWithoutItsBase(t *testing.T) {
	bucket := memfs.NewBucket()
	writesFirst := func(c fstest.Call) bool { return writesData(c) && strings.HasPrefix(c.Name, "ckpt-00000001/") }
	slow, gate := holdAt(failWhen(bucket, errInjected, writesFirst), writesFirst)
	tr := mustOpen(t, slow, checkpoint.Options{CacheDir: t.TempDir(), Deltas: true})
	tr.mustSave(t, 1, 20)
	close(gate.opened)
	require.ErrorContains(t, tr.Flush(t.Context()), "the checkpoint that it builds on was not uploaded")
	require.Empty(t, loadableSteps(t, bucket))

	tr.mustSave(t, 300)
	require.NoError(t, tr.Close())
	require.Equal(t, []int64{300}, loadableSteps(t, bucket))
}

func TestOpenFreesTheStageOfAKilledWriter(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir()}
		old := startRanks(t, options, fsys)
		old.mustStore(t, 1)
		old.kill()
		entry := filepath.Dir(filepath.Dir(cachedFiles(t, options.CacheDir, "amount")[0]))
		stage := filepath.Join(filepath.Dir(entry), "stage-"+filepath.Base(entry))
		require.NoError(t, os.CopyFS(stage, os.DirFS(entry)))
		startRanks(t, options, fsys)
		require.NoDirExists(t, stage, "it may hold the room that the next save needs")
	})
}

func TestCachedSaveDoesNotTakeItsOwnPruneForDamage(t *testing.T) {
	bucket, log := memfs.NewBucket(), new(logbook)
	var isArmed atomic.Bool
	// The prune after the second upload has deleted the first checkpoint by the time it sweeps.
	slow, gate := holdAt(bucket, func(call fstest.Call) bool {
		return isArmed.Load() && call.Op == "Remove" && strings.HasPrefix(call.Name, ".ckpt/marks/")
	})
	tr := startAlone(t, slow, checkpoint.Options{CacheDir: t.TempDir(), Incremental: true, Keep: checkpoint.Policy{Last: 1}, Logger: log.logger()})
	save := func(text string) checkpoint.Info {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), []byte(text), 0o600))
		info, err := tr.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "dir", State: checkpoint.Dir{Path: dir}})
		require.NoError(t, err)
		return info
	}
	save("nothing of this is used again")
	require.NoError(t, tr.Flush(t.Context()))
	isArmed.Store(true)
	save(frozenText)
	<-gate.reached
	third := save(frozenText)
	close(gate.opened)
	require.NoError(t, tr.Flush(t.Context()))
	require.Empty(t, log.take())
	require.Equal(t, []int64{2}, third.Ancestors)
}

func TestSaveAfterAbortEvictsNothingThatTheStoreLacks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		bucket, options := memfs.NewBucket(), checkpoint.Options{CacheDir: t.TempDir(), CacheSize: 1}
		slow, _ := holdAt(bucket, writesData)
		j := launch(t, slow, "first", 2, options)
		j.mustSave(t, 1)
		j[0].Abort()
		j[1].Abort()
		synctest.Wait()
		j[0].mustSave(t, 2) // which rank 1 never makes
		eachRank(2, func(rank int) error { return j[rank].Close() })
		launch(t, bucket, "second", 2, options).mustLoad(t, 1, 0)
	})
}
