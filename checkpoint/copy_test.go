package checkpoint_test

import (
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

var packedChain = checkpoint.Options{Deltas: true, Incremental: true, Compress: true, MaxChain: 2}

func TestCopyThereAndBack(t *testing.T) {
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		src, back := checkpoint.Store{FS: memfs.NewDisk()}, memfs.NewBucket()
		mustOpen(t, src.FS, packedChain).mustSave(t, 1, 2, 3, 4, 5)
		require.NoError(t, src.Pin(t.Context(), 2))
		_, err := src.CopyTo(t.Context(), fsys)
		require.NoError(t, err)
		require.Equal(t, []int64{1, 2, 3, 4, 5}, loadableSteps(t, fsys))

		there := checkpoint.Store{FS: fsys}
		_, err = there.Prune(t.Context(), checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{})
		require.NoError(t, err)
		_, err = src.CopyTo(t.Context(), fsys)
		require.NoError(t, err)
		require.Equal(t, []int64{1, 2, 4, 5}, loadableSteps(t, fsys), "the pin came along, and pruned ones stay away")

		mustOpen(t, back, checkpoint.Options{}).mustSave(t, 11, 12, 13, 14, 15, 16)
		copied, err := there.CopyTo(t.Context(), back, 5)
		require.NoError(t, err)
		require.Equal(t, []int64{7}, copied[1].To.Ancestors, "the base came along under a new number")
		require.Equal(t, []int64{11, 12, 13, 14, 15, 16, 4, 5}, loadableSteps(t, back))
	})
}

func TestCopyResumesAfterAFaultAtEveryCall(t *testing.T) {
	src := checkpoint.Store{FS: memfs.NewDisk()}
	mustOpen(t, src.FS, packedChain).mustSave(t, 1, 2)
	require.NoError(t, src.Pin(t.Context(), 2))
	require.NoError(t, score(t, src.FS, 2, 0.5))
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		for n, struck := int64(1), true; struck; n += testenv.Stride() {
			dst := newFS()
			var calls, placed atomic.Int64
			counted := failWhen(dst, nil, func(c fstest.Call) bool {
				return c.Phase == fstest.After && (c.Op == "Create" || c.Op == "Rename") && strings.Contains(c.Name, "/counter/") && placed.Add(1) < 0
			})
			_, _ = src.CopyTo(t.Context(), failWhen(counted, errInjected, func(fstest.Call) bool { return calls.Add(1) >= n }))
			loadableSteps(t, dst)
			copied, err := src.CopyTo(t.Context(), counted)
			require.NoError(t, err)
			require.EqualValues(t, 2, copied[1].To.Number)
			require.Equal(t, []int64{1, 2}, loadableSteps(t, dst))
			require.EqualValues(t, 6, placed.Load(), "no file is copied twice")
			c, err := checkpoint.Store{FS: dst}.Inspect(t.Context(), 2)
			require.NoError(t, err)
			require.True(t, c.Info.Pinned, "fault %d lost the pin", n)
			require.Equal(t, 0.5, c.Info.Status.Metrics["loss"])
			struck = calls.Load() >= n
		}
	})
}

func TestCopyPassesOverDamage(t *testing.T) {
	src, dst := memfs.NewDisk(), memfs.NewBucket()
	mustOpen(t, src, packedChain).mustSave(t, 1, 20, 300, 4)
	rewrite(t, src, "ckpt-00000002/counter/amount%packed", flip)
	_, err := checkpoint.Store{FS: src}.CopyTo(t.Context(), dst)
	require.ErrorIs(t, err, checkpoint.ErrCorrupt)
	require.Equal(t, []int64{1, 4}, loadableSteps(t, dst))
}

func TestAnyHistoryLeavesEveryListedCheckpointLoadable(t *testing.T) {
	for seed := range testenv.Cases(40) {
		rng := rand.New(rand.NewPCG(seed, 0))
		var fuse atomic.Int64 // a call fails when this burns down to zero
		stores := []fs.FS{memfs.NewDisk(), memfs.NewBucket()}
		trainers := make([]*trainer, len(stores))
		for step := range int64(30) {
			i := rng.IntN(2)
			faulty := failWhen(stores[i], errInjected, func(fstest.Call) bool { return fuse.Add(-1) == 0 })
			fuse.Store(rng.Int64N(300))
			switch action := rng.IntN(10); {
			case action == 0:
				_, _ = checkpoint.Store{FS: faulty}.Prune(t.Context(), checkpoint.Policy{Last: 1, Every: 7}, checkpoint.PruneOptions{})
			case action == 1:
				_, _ = checkpoint.Store{FS: stores[1-i]}.CopyTo(t.Context(), faulty)
			case action == 2 || trainers[i] == nil:
				options := packedChain
				options.Keep.Last, options.Deltas, options.MaxChain = rng.IntN(3), rng.IntN(2) == 0, 1+rng.IntN(5)
				if tr, err := openTrainer(t.Context(), faulty, options); err == nil {
					trainers[i] = tr
				}
			default:
				_, _ = trainers[i].save(t.Context(), step)
			}
			loadableSteps(t, stores[i])
		}
	}
}

func TestCopyNeitherRollsBackNorVouchesForABadCopy(t *testing.T) {
	src, dst := checkpoint.Store{FS: memfs.NewDisk()}, memfs.NewDisk()
	mustOpen(t, src.FS, checkpoint.Options{}).mustSave(t, 1, 2)
	_, err := src.CopyTo(t.Context(), dst, 2)
	require.NoError(t, err)
	_, err = src.CopyTo(t.Context(), dst, 1)
	require.ErrorContains(t, err, "rolled back")

	require.NoError(t, dst.Remove(t.Context(), "ckpt-00000002/counter/amount"))
	_, err = src.CopyTo(t.Context(), dst)
	require.ErrorIs(t, err, checkpoint.ErrCorrupt)
	require.NoError(t, dst.Remove(t.Context(), "ckpt-00000002"))
	_, err = src.CopyTo(t.Context(), dst)
	require.NoError(t, err)
	require.Equal(t, []int64{1, 2}, loadableSteps(t, dst))
}

func TestCopyNoticesThatItsBaseWasRemoved(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		from, to := newFS(), newFS()
		mustOpen(t, from, checkpoint.Options{Deltas: true}).mustSave(t, 1, 2)
		_, err := checkpoint.Store{FS: from}.CopyTo(t.Context(), to, 1)
		require.NoError(t, err)

		slow, gate := holdAt(from, func(c fstest.Call) bool { return strings.HasPrefix(c.Name, "ckpt-00000002/counter/") })
		wait := inBackground(func() ([]checkpoint.Copied, error) { return checkpoint.Store{FS: slow}.CopyTo(t.Context(), to, 2) })
		<-gate.reached
		require.NoError(t, to.Remove(t.Context(), "ckpt-00000001"))
		close(gate.opened)
		_, err = wait()
		require.ErrorContains(t, err, "its base is gone")
		require.Empty(t, loadableSteps(t, to))
	})
}

func TestCopyFencesAWriterThatIsAboutToPublish(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		from, to := newFS(), newFS()
		mustOpen(t, from, checkpoint.Options{}).mustSave(t, 10)
		finish := pauseSave(t, to, publishes(1, fstest.Before))
		_, err := checkpoint.Store{FS: from}.CopyTo(t.Context(), to)
		require.NoError(t, err)
		require.ErrorIs(t, finish(), checkpoint.ErrFenced)
		require.Equal(t, []int64{10}, loadableSteps(t, to))
	})
}
