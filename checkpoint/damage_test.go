package checkpoint_test

import (
	"math"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
)

func TestAnyDamageIsFoundAndPassed(t *testing.T) {
	harms := map[string]func([]byte) []byte{
		"flip":   flip,
		"cut":    func(data []byte) []byte { return data[:len(data)-1] },
		"extend": func(data []byte) []byte { return append(data, '\n') },
		"remove": func([]byte) []byte { return nil },
	}
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		_, hasDirs := fsys.(fs.DirFS)
		for _, compress := range []bool{false, true} {
			newest := mustOpen(t, fsys, checkpoint.Options{Compress: compress}).mustSave(t, 1, 2)
			for _, name := range allFiles(t, fsys, newest.Path[strings.LastIndex(newest.Path, "/")+1:]) {
				for kind, harm := range harms {
					if strings.Contains(name, "empty") && (kind == "flip" || kind == "cut") {
						continue
					}
					undo := rewrite(t, fsys, name, harm)
					info, err := load(t.Context(), fsys, checkpoint.Newest)
					require.NoError(t, err)
					require.EqualValues(t, 1, info.Status.Step, "%s %s", kind, name)
					// In an object store, no manifest means not committed.
					if hasDirs || kind != "remove" || !strings.HasSuffix(name, "manifest.json") {
						require.Len(t, info.Skipped, 1)
						require.ErrorContains(t, info.Skipped[0], name)
						damage, err := checkpoint.Store{FS: fsys}.Verify(t.Context(), newest.Number)
						require.NoError(t, err)
						require.Len(t, damage, 1)
						_, err = load(t.Context(), fsys, newest.Number)
						require.ErrorIs(t, err, checkpoint.ErrCorrupt, "a number never falls back")
					}
					undo()
				}
			}
		}
	})
}

func TestAllDamagedIsNotAFreshStart(t *testing.T) {
	disk := memfs.NewDisk()
	tr := mustOpen(t, disk, checkpoint.Options{})
	tr.mustSave(t, 1, 2)
	rewrite(t, disk, "ckpt-00000001/manifest.json", flip)
	rewrite(t, disk, "ckpt-00000002/counter/amount", flip)
	_, err := tr.LoadCheckpoint(t.Context(), tr.part())
	require.ErrorIs(t, err, checkpoint.ErrCorrupt)
	require.NotErrorIs(t, err, checkpoint.ErrNoCheckpoint)
}

func TestTroubleReadingNeverFallsBack(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		fsys := newFS()
		mustOpen(t, fsys, checkpoint.Options{Compress: true}).mustSave(t, 1, 2)
		for n := int64(1); ; n++ {
			var calls atomic.Int64
			info, err := load(t.Context(), failWhen(fsys, syscall.EACCES, func(fstest.Call) bool { return calls.Add(1) == n }), checkpoint.Newest)
			if calls.Load() < n {
				require.EqualValues(t, 2, info.Status.Step)
				return
			}
			require.ErrorIs(t, err, syscall.EACCES)
			require.NotErrorIs(t, err, checkpoint.ErrCorrupt)
			require.NotErrorIs(t, err, checkpoint.ErrNoCheckpoint)
		}
	})
}

func TestDamagedCheckpointDoesNotDisplaceASoundOne(t *testing.T) {
	disk := memfs.NewDisk()
	mustOpen(t, disk, keepLast(2)).mustSave(t, 1, 2)
	rewrite(t, disk, "ckpt-00000002/counter/amount", flip)
	tr := mustOpen(t, disk, keepLast(2))
	_, err := tr.LoadCheckpoint(t.Context(), tr.part())
	require.NoError(t, err)
	tr.mustSave(t, 3)
	require.Equal(t, []int64{1, 3}, loadableSteps(t, disk))

	// Nobody has read this one, but it lacks a file.
	require.NoError(t, disk.Remove(t.Context(), "ckpt-00000003/counter/empty"))
	tr.mustSave(t, 4)
	require.Equal(t, []int64{1, 4}, loadableSteps(t, disk))
}

func TestPruneDuringASlowLoad(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		tr := mustOpen(t, fsys, keepLast(1))
		tr.mustSave(t, 1)
		slow, gate := holdAt(fsys, func(c fstest.Call) bool { return strings.HasSuffix(c.Name, "frozen") })
		wait := inBackground(func() (checkpoint.Info, error) { return load(t.Context(), slow, checkpoint.Newest) })
		<-gate.reached
		tr.mustSave(t, 2)
		close(gate.opened)
		info, err := wait()
		require.NoError(t, err)
		require.EqualValues(t, 2, info.Status.Step)
		require.Empty(t, info.Skipped)
	})
}

func TestIncrementalSaveDoesNotBuildOnDamage(t *testing.T) {
	disk := memfs.NewDisk()
	mustOpen(t, disk, checkpoint.Options{}).mustSave(t, 1, 2)
	rewrite(t, disk, "ckpt-00000002/counter/amount", flip)
	mustOpen(t, disk, checkpoint.Options{Incremental: true, Keep: checkpoint.Policy{Last: 2}}).mustSave(t, 2)
	require.Equal(t, []int64{1, 2}, loadableSteps(t, disk))
}

func TestRepairedCheckpointCountsAgain(t *testing.T) {
	disk := memfs.NewDisk()
	tr := mustOpen(t, disk, keepLast(2))
	tr.mustSave(t, 1, 2)
	repair := rewrite(t, disk, "ckpt-00000002/counter/amount", flip)
	_, err := tr.LoadCheckpoint(t.Context(), tr.part())
	require.NoError(t, err)
	repair()
	tr.mustSave(t, 3)
	require.Equal(t, []int64{2, 3}, loadableSteps(t, disk))
}

func TestStrayFileWithACheckpointsName(t *testing.T) {
	disk := memfs.NewDisk()
	require.NoError(t, fs.Touch(t.Context(), disk, "ckpt-00000002"))
	mustOpen(t, disk, keepLast(2)).mustSave(t, 1, 2, 3)
	require.Equal(t, []int64{2, 3}, loadableSteps(t, disk))
}

func TestPruneVerifiesWhatItCountsOn(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1, 2, 3)
		rewrite(t, fsys, "ckpt-00000003/counter/amount", flip)
		mustPrune(t, fsys, checkpoint.Policy{Last: 1})
		info, err := load(t.Context(), fsys, checkpoint.Newest)
		require.NoError(t, err)
		require.EqualValues(t, 2, info.Number)
	})
}

func TestPruneVerifiesTheBest(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		store := checkpoint.Store{FS: fsys}
		mustOpen(t, fsys, checkpoint.Options{}).mustSave(t, 1, 2, 3, 4, 5)
		for n, loss := range map[int64]float64{1: 3, 2: 2, 3: 1, 4: 1, 5: math.NaN()} {
			_, err := store.Annotate(t.Context(), n, map[string]float64{"loss": loss}, nil)
			require.NoError(t, err)
		}
		rewrite(t, fsys, "ckpt-00000003/counter/amount", flip)
		rewrite(t, fsys, "ckpt-00000004/counter/amount", flip)
		_, err := store.Prune(t.Context(), checkpoint.Policy{Best: 1, BestBy: "loss"}, checkpoint.PruneOptions{})
		require.NoError(t, err)
		require.Equal(t, []int64{2, 5}, loadableSteps(t, fsys))
	})
}
