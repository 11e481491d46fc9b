package checkpoint_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// survives restarts a job that holds step 100, has it save 200 and 300 and prunes,
// with a fault at the nth phase of its storage calls. It reports whether there was
// an nth.
func survives(t *testing.T, fsys fs.FS, options checkpoint.Options, n int64, strike func(fs.FS) (after fs.FS, dead bool), cause error) bool {
	mustOpen(t, fsys, options).mustSave(t, 100)
	mustOpen(t, fsys, options) // leaves a claim to be sealed

	var calls atomic.Int64
	var dead atomic.Bool
	var struck fstest.Call
	after := fsys
	faulty := fstest.Intercept(fsys, func(_ context.Context, call fstest.Call) error {
		if calls.Add(1) == n {
			var lasting bool
			struck = call
			after, lasting = strike(fsys)
			dead.Store(lasting)
			return cause
		} else if dead.Load() {
			return cause
		}
		return nil
	})
	acknowledged := int64(100)
	if tr, err := openTrainer(t.Context(), faulty, options); err == nil {
		for _, step := range []int64{200, 300} {
			if _, err := tr.save(t.Context(), step); err == nil {
				acknowledged = step
			} else {
				require.NotErrorIs(t, err, checkpoint.ErrFenced, "at %v", struck)
			}
		}
	}
	t.Logf("fault %d: %v", n, struck)
	require.GreaterOrEqual(t, loadStep(t, after), acknowledged, "an acknowledged save is lost")
	loadableSteps(t, after)

	// The next job cleans up all that the fault left.
	mustOpen(t, after, keepLast(1)).mustSave(t, 400, 500)
	require.Len(t, allFiles(t, after, "."), 6, "the root's identity, one claim, a manifest and three files")
	return calls.Load() >= n
}

func oneCall(fsys fs.FS) (fs.FS, bool) { return fsys, false }
func outage(fsys fs.FS) (fs.FS, bool)  { return fsys, true }

func crash(fsys fs.FS) (fs.FS, bool) {
	if disk, ok := fsys.(*memfs.Disk); ok {
		return disk.Crash(), true
	}
	return fsys.(*memfs.Bucket).Crash(), true
}

func powerCut(fsys fs.FS) (fs.FS, bool) {
	if disk, ok := fsys.(*memfs.Disk); ok {
		return disk.PowerCut(), true
	}
	return crash(fsys)
}

func TestFaultAtEveryStorageCall(t *testing.T) {
	chained := keepLast(1)
	chained.Deltas, chained.Incremental = true, true
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		for _, kind := range []struct {
			name   string
			strike func(fs.FS) (fs.FS, bool)
			cause  error
		}{
			{"crash", crash, errInjected},
			{"power cut", powerCut, errInjected},
			{"refusal or lost reply", oneCall, syscall.EACCES},
			{"full disk", oneCall, syscall.ENOSPC},
		} {
			t.Run(kind.name, func(t *testing.T) {
				for _, options := range []checkpoint.Options{keepLast(1), chained} {
					n := int64(1)
					for survives(t, newFS(), options, n, kind.strike, kind.cause) {
						n += testenv.Stride()
					}
					require.Greater(t, n, int64(100))
				}
			})
		}
	})
}

// Real stores are slow, so they get every eleventh phase.
func TestFaultsOnRealStores(t *testing.T) {
	testenv.Roots(t, func(t *testing.T, root string) {
		t.Parallel()
		fsys := openRoot(t, root)
		for n := int64(1); survives(t, fsys, keepLast(1), n, []func(fs.FS) (fs.FS, bool){oneCall, outage}[n%2], errInjected); n += 11 {
			require.NoError(t, fsys.Remove(t.Context(), "."))
		}
	})
}

func TestDiskFillsAtEveryByte(t *testing.T) {
	for room, saved := int64(0), false; !saved; room += 7 {
		disk := memfs.NewDisk()
		tr := mustOpen(t, disk, keepLast(1))
		tr.mustSave(t, 100)
		disk.SetCapacity(disk.Used() + room)
		_, err := tr.save(t.Context(), 200)
		if saved = err == nil; saved {
			require.Equal(t, []int64{200}, loadableSteps(t, disk))
			continue
		}
		require.ErrorIs(t, err, syscall.ENOSPC)
		require.Equal(t, []int64{100}, loadableSteps(t, disk))
		disk.SetCapacity(-1)
		tr.mustSave(t, 300)
	}
}

func TestPruneFreesAFullDisk(t *testing.T) {
	disk := memfs.NewDisk()
	mustOpen(t, disk, checkpoint.Options{}).mustSave(t, 1, 2, 3)
	// A failed save that could not clean up lies below the highest claim.
	stuck := mustOpen(t, failWhen(disk, errInjected, func(c fstest.Call) bool {
		return c.Op == "Remove" && strings.Contains(c.Name, "stages") || c.Phase == fstest.After && strings.HasSuffix(c.Name, "frozen")
	}), checkpoint.Options{})
	for range 2 {
		_, err := stuck.save(t.Context(), 4)
		require.Error(t, err)
	}
	disk.SetCapacity(disk.Used())
	var freed atomic.Bool
	full := fstest.Intercept(disk, func(_ context.Context, call fstest.Call) error {
		if call.Op == "Remove" && strings.Contains(call.Name, "trash") {
			freed.Store(true)
		}
		if (call.Op == "Create" || call.Op == "Mkdir") && !freed.Load() {
			return syscall.ENOSPC // not even an empty file
		}
		return nil
	})
	mustPrune(t, full, checkpoint.Policy{Last: 1})
	require.Equal(t, []int64{3}, loadableSteps(t, disk))
	require.False(t, slices.ContainsFunc(allFiles(t, disk, "."), func(name string) bool { return strings.Contains(name, "stages/00000004") }))
}

func TestBookkeepingStaysSmall(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		fsys := newFS()
		for restart := range int64(1000) {
			if tr := mustOpen(t, fsys, checkpoint.Options{}); restart%100 == 99 {
				tr.mustSave(t, restart)
			}
		}
		mustPrune(t, fsys, checkpoint.Policy{Last: 1})
		require.Len(t, allFiles(t, fsys, "."), 6, fmt.Sprint(allFiles(t, fsys, ".")))
	})
}
