package checkpoint_test

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/checkpoint/internal/upload"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
)

type respelledBucket struct {
	fs.FS
	name string
}

type respelledDirs struct {
	fs.DirFS
	name string
}

func (r respelledBucket) String() string { return r.name }
func (r respelledDirs) String() string   { return r.name }

// respell returns the same root under another URL.
func respell(fsys fs.FS, name string) fs.FS {
	if dirs, ok := fsys.(fs.DirFS); ok {
		return respelledDirs{dirs, name}
	}
	return respelledBucket{fsys, name}
}

// dieInAnOutage stores step 1, and leaves steps 2 and 3 in the cache, where the writer has claimed neither.
func dieInAnOutage(t *testing.T, fsys fs.FS, options checkpoint.Options, ranks int) {
	view, unplugged := pluggable(fsys)
	j := startRanks(t, options, slices.Repeat([]fs.FS{view}, ranks)...)
	j.mustStore(t, 1)
	unplugged.Store(true)
	j.mustSave(t, 2, 3)
	j.kill()
}

func copyRoot(t *testing.T, fsys fs.FS) fs.FS {
	duplicate := memfs.NewBucket()
	for _, name := range allFilesWithWitnesses(t, fsys, ".") {
		require.NoError(t, fs.Copy(t.Context(), fsys, name, duplicate, name))
	}
	return respell(duplicate, "s3://copy")
}

func TestCacheIsFoundUnderAnotherSpellingOfTheRoot(t *testing.T) {
	for _, ranks := range []int{1, 2} {
		inBubbles(t, func(t *testing.T, fsys fs.FS) {
			options := checkpoint.Options{CacheDir: t.TempDir(), Deltas: true}
			dieInAnOutage(t, fsys, options, ranks)
			j := startRanks(t, options, slices.Repeat([]fs.FS{respell(fsys, "hdfs://alias")}, ranks)...)
			j.mustLoad(t, 3, 0)
			j.mustStore(t, 4)
			j.kill()
			startRanks(t, options, slices.Repeat([]fs.FS{fsys}, ranks)...).mustLoad(t, 4, 0)
		})
	}
}

func TestRecoveredSaveHidesNoCacheFromAnotherSpelling(t *testing.T) {
	inBubbles(t, func(t *testing.T, fsys fs.FS) {
		options := checkpoint.Options{CacheDir: t.TempDir()}
		// The second writer recovers the first's last saves, under numbers below their own.
		for _, steps := range [][]int64{{1, 2, 3, 4, 5, 6, 7, 8}, {9}} {
			view, unplugged := pluggable(fsys)
			j := startRanks(t, options, view)
			unplugged.Store(true)
			j.mustSave(t, steps...)
			j.kill()
		}
		startRanks(t, options, respell(fsys, "hdfs://alias")).mustLoad(t, 9, 0)
	})
}

func TestLinkToARootSharesItsCacheFolder(t *testing.T) {
	dir, options := t.TempDir(), checkpoint.Options{CacheDir: t.TempDir()}
	strand(t, fs.Local(filepath.Join(dir, "root")), options, nil, []int64{1})
	require.NoError(t, os.Symlink("root", filepath.Join(dir, "link")))
	startRanks(t, options, fs.Local(filepath.Join(dir, "link"))).mustLoad(t, 1, 0)
	folders, err := os.ReadDir(options.CacheDir)
	require.NoError(t, err)
	require.Len(t, folders, 1)
}

func TestCopyOfARootTakesNothingFromItsCache(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		original, options := memfs.NewBucket(), checkpoint.Options{CacheDir: t.TempDir(), CacheSize: 1}
		dieInAnOutage(t, original, options, 1)
		fork := startRanks(t, options, copyRoot(t, original))
		fork.mustStore(t, 50, 60)
		j := startRanks(t, options, original)
		j.mustLoad(t, 3, 0)
		j.mustStore(t, 4)
		fork.mustStore(t, 70)
	})
}

func TestCopyOfARootGetsNoSaveThatTheOriginalMadeLongAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		original, options := memfs.NewBucket(), checkpoint.Options{CacheDir: t.TempDir(), CacheSize: 1}
		view, unplugged := pluggable(original)
		j := startRanks(t, options, view)
		j.mustStore(t, 1)
		fork := copyRoot(t, original)
		j.mustStore(t, 2)
		unplugged.Store(true)
		j.mustSave(t, 3)
		startRanks(t, options, fork).mustLoad(t, 1, 1)
	})
}

func TestFullCacheFreesOnlyWhatAStoreHas(t *testing.T) {
	for _, ranks := range []int{1, 2} {
		synctest.Test(t, func(t *testing.T) {
			dir := t.TempDir()
			options := checkpoint.Options{CacheDir: dir, Incremental: true}
			ended, stranded := respell(memfs.NewBucket(), "s3://ended"), respell(memfs.NewBucket(), "s3://stranded")
			startRanks(t, options, ended).mustStore(t, 1, 2)
			dieInAnOutage(t, stranded, options, 1)

			// The disk has room for the two stranded saves and one more, and is full before that.
			isFull := func() bool {
				saves, _ := filepath.Glob(filepath.Join(dir, "*", "rank-00000", "0*"))
				return len(saves) >= 3
			}
			tight := options
			tight.SetTiers(upload.Kind{Dir: dir, Size: 2, Disk: func(dir string) fs.DirFS {
				return fstest.Intercept(fs.Local(dir), func(_ context.Context, call fstest.Call) error {
					if call.Phase == fstest.Midway && strings.Contains(call.Name, "/counter/") && strings.HasSuffix(dir, "0") && isFull() {
						return syscall.ENOSPC
					}
					return nil
				}).(fs.DirFS)
			}})
			j := startRanks(t, tight, slices.Repeat([]fs.FS{memfs.NewBucket()}, ranks)...)
			j.mustStore(t, 1, 2, 3)
			j.mustLoad(t, 3, 0)
			startRanks(t, options, stranded).mustLoad(t, 3, 0)
		})
	}
}

func TestFullCacheCostsNoSaveOfAnUnfinishedRecovery(t *testing.T) {
	bucket := memfs.NewBucket()
	options := checkpoint.Options{CacheDir: t.TempDir()}
	strand(t, bucket, options, []int64{1}, []int64{2, 3})
	hasSecond := func(call fstest.Call) bool { return writesData(call) && loadStep(t, bucket) == 2 }
	_, err := openTrainer(t.Context(), failWhen(bucket, errInjected, hasSecond), options)
	require.ErrorIs(t, err, errInjected)

	var neighbour checkpoint.Options
	neighbour.SetTiers(upload.Kind{Dir: options.CacheDir, Size: 2, Disk: func(dir string) fs.DirFS {
		return failWhen(fs.Local(dir), syscall.ENOSPC, func(call fstest.Call) bool { return call.Op == "Create" }).(fs.DirFS)
	}})
	_, err = openTrainer(t.Context(), respell(memfs.NewBucket(), "s3://neighbour"), neighbour)
	require.ErrorIs(t, err, syscall.ENOSPC)

	mustOpen(t, bucket, options)
	require.Equal(t, []int64{1, 2, 3}, loadableSteps(t, bucket))
}
