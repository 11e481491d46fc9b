package checkpoint_test

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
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

var errInjected = errors.New("injected fault")

func writesData(call fstest.Call) bool {
	return call.Op == "Create" && call.Phase == fstest.Before && strings.Contains(call.Name, "/counter/")
}

func TestSaveLoadAndKeep(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		t.Setenv("TMPDIR", "/nonexistent") // nothing is staged there
		tr := mustOpen(t, fsys, keepLast(1))
		_, err := tr.LoadCheckpoint(t.Context(), tr.part())
		require.ErrorIs(t, err, checkpoint.ErrNoCheckpoint)

		status := trainstatus.Status{Epoch: 2, Step: math.MaxInt64, RNG: []byte{1}, Metrics: map[string]float64{"loss": math.NaN()}}
		tr.value = 7
		first, err := tr.SaveCheckpoint(t.Context(), status, tr.part())
		require.NoError(t, err)
		tr.value = 0
		loaded, err := tr.LoadCheckpoint(t.Context(), tr.part())
		require.NoError(t, err)
		require.True(t, status.Equal(loaded.Status))
		require.EqualValues(t, 7, tr.value)

		require.Equal(t, first.Number+1, tr.mustSave(t, 5).Number)
		require.Equal(t, []int64{5}, loadableSteps(t, fsys), "a lower step is still the newer checkpoint")
		require.NoError(t, tr.Close())
		_, err = tr.save(t.Context(), 6)
		require.ErrorContains(t, err, "closed")
	})
}

func TestRootThatIsAFile(t *testing.T) {
	root := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(root, []byte("mine"), 0o666))
	_, err := checkpoint.Open(t.Context(), fs.Local(root), checkpoint.Options{})
	require.ErrorIs(t, err, syscall.ENOTDIR)
	require.ErrorContains(t, err, root)
	_, err = load(t.Context(), fs.Local(root), checkpoint.Newest)
	require.ErrorIs(t, err, syscall.ENOTDIR)
}

func TestPartialLoadAndMissingPart(t *testing.T) {
	disk := memfs.NewDisk()
	tr := mustOpen(t, disk, checkpoint.Options{})
	settings, rng := map[string]int{"a": 1}, rand.NewPCG(1, 2)
	parts := []checkpoint.Part{{Name: "settings", State: checkpoint.JSON(&settings)}, {Name: "rng", State: checkpoint.Binary(rng)}}
	_, err := tr.SaveCheckpoint(t.Context(), trainstatus.Status{}, parts...)
	require.NoError(t, err)
	want := rng.Uint64()
	settings = map[string]int{"b": 2}

	_, err = tr.LoadCheckpoint(t.Context(), parts[0], tr.part())
	require.ErrorIs(t, err, checkpoint.ErrIncompatible)
	var wrongType string
	_, err = tr.LoadCheckpoint(t.Context(), parts[0], checkpoint.Part{Name: "rng", State: checkpoint.JSON(&wrongType)})
	require.ErrorIs(t, err, checkpoint.ErrIncompatible)
	require.Equal(t, map[string]int{"b": 2}, settings, "a failed load changes nothing")

	_, err = tr.LoadCheckpoint(t.Context(), parts[1])
	require.NoError(t, err)
	require.Equal(t, want, rng.Uint64())
	_, err = tr.LoadNumber(t.Context(), 1, parts[0])
	require.NoError(t, err)
	require.Equal(t, map[string]int{"a": 1}, settings)
	_, err = tr.LoadNumber(t.Context(), 2, parts[0])
	require.ErrorIs(t, err, checkpoint.ErrNoCheckpoint)
}

func TestBadPartsAreRefused(t *testing.T) {
	tr := mustOpen(t, memfs.NewDisk(), checkpoint.Options{})
	for _, name := range []string{"", "../up", ".ckpt", "Manifest.json", "COUNTER"} {
		_, err := tr.SaveCheckpoint(t.Context(), trainstatus.Status{}, tr.part(), checkpoint.Part{Name: name, State: new(counter)})
		require.Error(t, err, name)
	}
	require.EqualValues(t, 1, tr.mustSave(t, 1).Number)
}

func TestReadersNeverWrite(t *testing.T) {
	disk := memfs.NewDisk()
	mustOpen(t, disk, checkpoint.Options{}).mustSave(t, 1, 2, 3)
	mustOpen(t, disk, checkpoint.Options{})
	rewrite(t, disk, "ckpt-00000003/counter/amount", flip)
	store := checkpoint.Store{FS: fstest.Intercept(disk, func(_ context.Context, call fstest.Call) error {
		if call.Op != "List" && call.Op != "Open" && call.Op != "Stat" {
			t.Errorf("%v", call)
		}
		return nil
	})}
	info, err := load(t.Context(), store.FS, checkpoint.Newest)
	require.NoError(t, err)
	require.Len(t, info.Skipped, 1)
	verdicts, err := store.Prune(t.Context(), checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{DryRun: true})
	require.NoError(t, err)
	require.Empty(t, verdicts[0].Reasons)
}

func TestCancelledSaveLeavesNoData(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		fsys := newFS()
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		tr := mustOpen(t, fstest.Intercept(fsys, func(_ context.Context, call fstest.Call) error {
			if call.Phase == fstest.After && strings.HasSuffix(call.Name, "amount") {
				cancel()
			}
			return nil
		}), checkpoint.Options{})
		_, err := tr.save(ctx, 1)
		require.ErrorIs(t, err, context.Canceled)
		require.Equal(t, []string{".ckpt/claims/00000001/record.json", ".ckpt/root/record.json"}, allFiles(t, fsys, "."))
	})
}

func TestAsyncSaveFreezesStateAndBoundsWhatIsInFlight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk := memfs.NewDisk()
		stalled, gate := holdAt(disk, writesData)
		tr := mustOpen(t, stalled, checkpoint.Options{})
		tr.value = 1
		status := trainstatus.Status{Step: 1, Labels: map[string]string{"k": "then"}}
		pending, err := tr.SaveCheckpointAsync(t.Context(), status, tr.part())
		require.NoError(t, err)
		tr.value, status.Labels["k"] = 2, "later"

		second := inBackground(func() (*checkpoint.Pending, error) {
			return tr.SaveCheckpointAsync(t.Context(), trainstatus.Status{Step: 2}, tr.part())
		})
		synctest.Wait()
		require.EqualValues(t, 1, tr.captured, "the second save waits before it captures")
		require.Empty(t, loadableSteps(t, disk))

		close(gate.opened)
		info, err := pending.Wait(t.Context())
		require.NoError(t, err)
		require.Equal(t, "then", info.Status.Labels["k"])
		_, err = second()
		require.NoError(t, errors.Join(err, tr.Close()))
		require.Equal(t, []int64{1, 2}, loadableSteps(t, disk))
	})
}

func TestAsyncFailureIsReportedOnce(t *testing.T) {
	var broken atomic.Bool
	tr := mustOpen(t, failWhen(memfs.NewDisk(), errInjected, func(c fstest.Call) bool { return broken.Load() && writesData(c) }), checkpoint.Options{})
	broken.Store(true)
	start := func() (*checkpoint.Pending, error) {
		return tr.SaveCheckpointAsync(t.Context(), trainstatus.Status{}, tr.part())
	}
	_, err := start()
	require.NoError(t, err)
	second, err := start()
	require.ErrorContains(t, err, "save checkpoint 1")
	_, err = second.Wait(t.Context())
	require.ErrorIs(t, err, errInjected)
	_, err = start()
	require.NoError(t, err, "Wait has reported it")
	require.ErrorContains(t, tr.Close(), "save checkpoint 3")
}

func TestAbortEndsABackgroundSave(t *testing.T) {
	stalled, gate := holdAt(memfs.NewDisk(), writesData)
	tr := mustOpen(t, stalled, checkpoint.Options{})
	_, err := tr.SaveCheckpointAsync(t.Context(), trainstatus.Status{}, tr.part())
	require.NoError(t, err)
	<-gate.reached
	tr.Abort()
	require.ErrorIs(t, tr.Close(), context.Canceled)
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the second empties the pools
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestMemoryStaysFlatOverAThousandSaves(t *testing.T) {
	options := keepLast(2)
	options.Incremental, options.Deltas, options.MaxChain = true, true, 3
	tr := mustOpen(t, memfs.NewDisk(), options)
	var early int64
	for step := range int64(1100) {
		tr.value = step
		_, err := tr.SaveCheckpointAsync(t.Context(), trainstatus.Status{Step: step, RNG: make([]byte, 4096)}, tr.part())
		require.NoError(t, err)
		if step == 99 {
			require.NoError(t, tr.Flush(t.Context()))
			early = liveHeap()
		}
	}
	require.NoError(t, tr.Flush(t.Context()))
	require.Less(t, liveHeap()-early, int64(512<<10))
	runtime.KeepAlive(tr)
}

func TestDeltaNeedsTheSameState(t *testing.T) {
	disk := memfs.NewDisk()
	a := mustOpen(t, disk, checkpoint.Options{Deltas: true})
	b := &trainer{Saver: a.Saver}
	a.mustSave(t, 1)
	b.mustSave(t, 20)
	require.Empty(t, a.mustSave(t, 300).Ancestors)
	require.Equal(t, []int64{3}, a.mustSave(t, 4000).Ancestors)
	require.Equal(t, []int64{1, 20, 300, 4000}, loadableSteps(t, disk))
}

func TestSaveNeedsNoTemporaryFolder(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", "/dev/null/unusable")
	root := fs.Local(filepath.Join(dir, "root"))
	mustOpen(t, root, packedChain).mustSave(t, 1, 2)
	require.Equal(t, []int64{1, 2}, loadableSteps(t, root))
}

func TestUnseenFailuresAreCapped(t *testing.T) {
	tr := mustOpen(t, failWhen(memfs.NewBucket(), errInjected, writesData), checkpoint.Options{CacheDir: t.TempDir()})
	for step := range int64(40) {
		tr.mustSave(t, step)
	}
	err := tr.Close()
	require.ErrorContains(t, err, "save checkpoint 1:")
	require.ErrorContains(t, err, "save checkpoint 40:")
	require.Less(t, strings.Count(err.Error(), "save checkpoint"), 20)
}
