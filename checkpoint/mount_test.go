package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/testing/mounts"
)

func TestRanksOnNFSDoNotWaitOutACachedMiss(t *testing.T) {
	for _, options := range []checkpoint.Options{keepLast(1), {CacheDir: t.TempDir(), Deltas: true}} {
		synctest.Test(t, func(t *testing.T) {
			server := memfs.NewDisk()
			hosts := []fs.FS{mounts.CachedMisses(server, time.Now), mounts.CachedMisses(server, time.Now), mounts.CachedMisses(server, time.Now)}
			require.Less(t, timeTaken(func() {
				for _, step := range []int64{1, 3} {
					j := startRanks(t, options, hosts...)
					j.mustStore(t, step, step+1)
					j.mustLoad(t, step+1, 0)
				}
			}), 10*time.Second)
		})
	}
}

// lookTooEarly has an NFS client remember that checkpoint n is missing.
func lookTooEarly(t *testing.T, host fs.FS, n int64) {
	_, err := host.Stat(t.Context(), fmt.Sprintf("ckpt-%08d", n))
	require.ErrorIs(t, err, fs.ErrNotExist)
}

func TestCachedMissIsNotTakenForDamage(t *testing.T) {
	for name, hidden := range map[string]int64{"the base": 1, "the newest": 2} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := memfs.NewDisk()
				rank, reader := mounts.CachedMisses(server, time.Now), mounts.CachedMisses(server, time.Now)
				j := startRanks(t, checkpoint.Options{Deltas: true}, server, rank)
				lookTooEarly(t, rank, hidden)
				lookTooEarly(t, reader, hidden)
				j.mustStore(t, 1, 2)
				j.mustLoad(t, 2, 0)

				damage, err := checkpoint.Store{FS: reader}.Verify(t.Context(), 2)
				require.NoError(t, err)
				require.Empty(t, damage)
			})
		})
	}
}

func TestCachedMissEndsNoChain(t *testing.T) {
	for _, options := range []checkpoint.Options{
		{Deltas: true}, {Incremental: true}, {Deltas: true, CacheDir: t.TempDir()}, {Incremental: true, CacheDir: t.TempDir()},
	} {
		synctest.Test(t, func(t *testing.T) {
			server := memfs.NewDisk()
			rank, reader := mounts.CachedMisses(server, time.Now), mounts.CachedMisses(server, time.Now)
			options.Keep.Last = 2 // so that a save reads its base back
			j := startRanks(t, options, server, rank)
			lookTooEarly(t, rank, 1)
			lookTooEarly(t, reader, 1)
			j.mustStore(t, 1)
			j.mustStore(t, 2)

			damage, err := checkpoint.Store{FS: reader}.Verify(t.Context(), 2)
			require.NoError(t, err)
			require.Empty(t, damage)
			infos, err := checkpoint.Store{FS: server}.List(t.Context())
			require.NoError(t, err)
			require.NoError(t, infos[0].Problem)
			require.Equal(t, []int64{1}, infos[1].Ancestors)
		})
	}
}

func TestCachedMissHidesNoCheckpointFromAWatcher(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := memfs.NewDisk()
		host, tr := mounts.CachedMisses(server, time.Now), mustOpen(t, server, checkpoint.Options{})
		tr.mustSave(t, 1)
		lookTooEarly(t, host, 2)
		tr.mustSave(t, 2, 3)
		seen, err := watchSteps(t.Context(), host, checkpoint.WatchOptions{After: 1, Timeout: time.Minute})
		require.NoError(t, err)
		require.Equal(t, []int64{2, 3}, seen)
	})
}

func TestStaleHandleRestartsALoad(t *testing.T) {
	server := memfs.NewDisk()
	tr := mustOpen(t, server, keepLast(1))
	tr.mustSave(t, 1)
	replace := sync.OnceFunc(func() { tr.mustSave(t, 2) })
	require.EqualValues(t, 2, loadStep(t, fstest.Intercept(mounts.StaleReads(server), func(_ context.Context, call fstest.Call) error {
		if call.Op == "Open" && call.Phase == fstest.After && strings.HasSuffix(call.Name, "amount") {
			replace()
		}
		return nil
	})))
}

func TestMountWhoseRenameIsNotExclusiveIsRefused(t *testing.T) {
	for _, mount := range []func(fs.DirFS) fs.DirFS{mounts.RenameInto, mounts.RenameByFile} {
		_, err := openTrainer(t.Context(), mount(memfs.NewDisk()), checkpoint.Options{})
		require.ErrorContains(t, err, "would not be safe")
	}
}

// A colleague with umask 022 makes folders whose contents the owner cannot remove.
func TestColleaguesFilesDoNotBlockTraining(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := memfs.NewDisk()
		startRanks(t, checkpoint.Options{}, disk).mustStore(t, 1)
		strand(t, disk, checkpoint.Options{CacheDir: t.TempDir()}, []int64{2}, []int64{3})
		theirs := allFiles(t, disk, ".")
		view := failWhen(disk, syscall.EACCES, func(call fstest.Call) bool {
			return call.Op == "Remove" && call.Phase == fstest.Before && slices.ContainsFunc(theirs, func(name string) bool {
				return name == call.Name || strings.HasPrefix(name, call.Name+"/") || strings.HasPrefix(call.Name, ".ckpt-trash-")
			})
		})
		for step := int64(4); step <= 6; step++ {
			startRanks(t, keepLast(1), view).mustStore(t, step)
			require.Equal(t, []int64{step}, loadableSteps(t, disk), "and pruning goes on")
		}
	})
}

func TestPipeInARootHangsNothing(t *testing.T) {
	original := t.TempDir()
	mustOpen(t, fs.Local(original), checkpoint.Options{Deltas: true}).mustSave(t, 1, 2)
	require.NoError(t, checkpoint.Store{FS: fs.Local(original)}.Pin(t.Context(), 1))
	places := []string{"ckpt-00000003", ".ckpt/claims/00000003", ".ckpt/caches", ".ckpt/rounds", ".ckpt/launches", ".ckpt-trash-x"}
	for name := range describeDir(t, original) {
		if !strings.HasPrefix(name, "ckpt-00000001/counter/") { // those of 2 stand for them
			places = append(places, name)
		}
	}
	for _, name := range places {
		root := t.TempDir()
		require.NoError(t, os.CopyFS(root, os.DirFS(original)))
		pipe := filepath.Join(root, name)
		require.NoError(t, errors.Join(os.RemoveAll(pipe), syscall.Mkfifo(pipe, 0o666)))

		done := make(chan struct{})
		go func() {
			defer close(done)
			ctx, store := t.Context(), checkpoint.Store{FS: fs.Local(root)}
			_, _ = load(ctx, store.FS, checkpoint.Newest)
			_, _ = store.Verify(ctx, checkpoint.Newest)
			_, _ = store.CopyTo(ctx, memfs.NewBucket())
			_, _ = store.Prune(ctx, checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{})
			if tr, err := openTrainer(ctx, store.FS, checkpoint.Options{Incremental: true}); err == nil {
				_, _ = tr.save(ctx, 3)
			}
		}()
		select {
		case <-done:
		case <-time.After(30 * time.Second):
			t.Fatalf("a pipe at %s hangs a call", name)
		}
	}
}

func TestSaverDoesNotLoadIntoTheRootsOwnNames(t *testing.T) {
	root := t.TempDir()
	_, err := commitDir(t, fs.Local(root), checkpoint.Options{}, makeDir(t, map[string]string{"a": "weights"}))
	require.NoError(t, err)
	target := checkpoint.Dir{Path: filepath.Join(root, "ckpt-00000009")}
	for _, state := range []checkpoint.Snapshotter{target, &target} {
		part := checkpoint.Part{Name: checkpoint.DirPart, State: state}
		_, err = mustOpen(t, fs.Local(root), checkpoint.Options{}).LoadCheckpoint(t.Context(), part)
		require.ErrorContains(t, err, "belongs to the root")
		_, err = checkpoint.Store{FS: fs.Local(root)}.Load(t.Context(), checkpoint.Newest, part)
		require.ErrorContains(t, err, "belongs to the root")
	}
	require.NoDirExists(t, target.Path)
}

func TestFoldersOfASharedRootAreWritableByItsGroup(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o022))
	root := t.TempDir()
	require.NoError(t, os.Chmod(root, os.ModeSetgid|0o775))
	info, err := os.Stat(root)
	require.NoError(t, err)
	if info.Mode()&os.ModeSetgid == 0 {
		t.Skip("the temporary folder cannot be made setgid")
	}
	mustOpen(t, fs.Local(root), checkpoint.Options{}).mustSave(t, 1, 2)
	for _, dir := range []string{".ckpt", ".ckpt/claims", ".ckpt/claims/00000002"} {
		info, err := os.Stat(filepath.Join(root, dir))
		require.NoError(t, err)
		require.EqualValues(t, 0o775, info.Mode().Perm(), dir)
	}
}

func TestRankWithoutItsLinkIsHeardAtOnceOnNFS(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := memfs.NewDisk()
		j := startRanks(t, checkpoint.Options{}, mounts.CachedMisses(server, time.Now), mounts.CachedMisses(server, time.Now))
		cutLink := func(int, int, string) error {
			time.Sleep(time.Second) // so that rank 0 looks in the store first
			return errInjected
		}
		network, hub := newSimNetwork(2, func(int) context.Context { return t.Context() }, cutLink), new(collective.Hub)
		for rank, tr := range j {
			tr.UseLinks(network.ends[rank], hub)
		}
		require.Less(t, timeTaken(func() { j.mustStore(t, 1, 2) }), 10*time.Second)
	})
}
