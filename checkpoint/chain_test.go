package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/trainstatus"
)

// saveAndUpload returns once the store has the step, or the save has failed.
func (j job) saveAndUpload(ctx context.Context, step int64, async bool) error {
	return errors.Join(eachRank(len(j), func(rank int) error {
		tr := j[rank]
		if !async {
			_, err := tr.save(ctx, step)
			return errors.Join(err, tr.Flush(ctx))
		}
		tr.value = step
		_, err := tr.SaveCheckpointAsync(ctx, trainstatus.Status{Step: step}, tr.part())
		return errors.Join(err, tr.Flush(ctx))
	})...)
}

func requireNewestIsFull(t *testing.T, fsys fs.FS, step int64) {
	t.Helper()
	info, err := load(t.Context(), fsys, checkpoint.Newest)
	require.NoError(t, err)
	require.Equal(t, step, info.Status.Step)
	require.Empty(t, info.Ancestors)
}

func TestMissingFileOfABaseEndsTheChain(t *testing.T) {
	for choices := range 32 {
		has := func(bit int) bool { return choices>>bit&1 == 1 }
		deltas, async, cached, ranks, keep := has(0), has(1), has(2), 1+choices>>3&1, 2*(choices>>4)
		t.Run(fmt.Sprintf("deltas=%t,async=%t,cached=%t,ranks=%d,keep=%d", deltas, async, cached, ranks, keep), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var log logbook
				options := checkpoint.Options{Deltas: deltas, Incremental: !deltas, Keep: checkpoint.Policy{Last: keep}, Logger: log.logger()}
				if cached {
					options.CacheDir = t.TempDir()
				}
				bucket := memfs.NewBucket()
				j := startRanks(t, options, slices.Repeat([]fs.FS{bucket}, ranks)...)
				j.mustStore(t, 1, 2)
				files := allFiles(t, bucket, "ckpt-00000001/counter")
				require.NoError(t, bucket.Remove(t.Context(), files[len(files)-1])) // the last rank's

				step := int64(3)
				// A delta that is frozen can no longer be made full.
				if deltas && async && !cached {
					require.Error(t, j.saveAndUpload(t.Context(), step, async))
					step++
				}
				require.NoError(t, j.saveAndUpload(t.Context(), step, async))
				require.Contains(t, log.take(), "is missing")
				j.mustLoad(t, step, 0)
				// With a cache, each rank looks after its own files.
				if !cached || ranks == 1 {
					requireNewestIsFull(t, bucket, step)
				}

				require.NoError(t, j.saveAndUpload(t.Context(), 5, async))
				j.mustLoad(t, 5, 0)
			})
		})
	}
}

func TestBaseThatAPruneFoundDamagedEndsTheChain(t *testing.T) {
	disk := memfs.NewDisk()
	tr := mustOpen(t, disk, checkpoint.Options{Deltas: true, MaxChain: 2})
	tr.mustSave(t, 1, 2, 3, 4)
	rewrite(t, disk, "ckpt-00000004/counter/amount", flip)
	mustPrune(t, disk, checkpoint.Policy{Last: 1})
	tr.mustSave(t, 5)
	requireNewestIsFull(t, disk, 5)
}

func TestCacheKeepsABaseThatWasNeverUploaded(t *testing.T) {
	for _, ranks := range []int{1, 2} {
		synctest.Test(t, func(t *testing.T) {
			bucket := memfs.NewBucket()
			options := checkpoint.Options{CacheDir: t.TempDir(), Deltas: true}
			view, unplugged := pluggable(bucket)
			j := startRanks(t, options, slices.Repeat([]fs.FS{view}, ranks)...)
			j.mustStore(t, 1)
			unplugged.Store(true)
			j.mustSave(t, 2, 3)
			want := int64(3)
			j[0].mustSave(t, 4, 5)
			if ranks == 1 {
				want = 5
			}
			j.kill()
			startRanks(t, options, slices.Repeat([]fs.FS{bucket}, ranks)...).mustLoad(t, want, 0)
		})
	}
}

func TestChainEndsOnlyWhenItNoLongerPays(t *testing.T) {
	push := func(t *testing.T, table *ps.SparseTable, rows int) {
		keys := make([]uint64, rows)
		for i := range keys {
			keys[i] = uint64(i)
		}
		require.NoError(t, table.Push(0, keys, slices.Repeat([]float32{1, 1, 0, 1, 1}, rows)))
	}
	withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
		options.Deltas, options.Keep.Last = true, 1
		tr := startAlone(t, fsys, options)
		table, err := ps.NewSparseTable(ps.SparseConfig{Dim: 1}, ps.Place{})
		require.NoError(t, err)
		save := func() (kept []checkpoint.Info) {
			_, err := tr.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "table", State: table})
			require.NoError(t, errors.Join(err, tr.Flush(t.Context())))
			kept, err = checkpoint.Store{FS: fsys}.List(t.Context())
			require.NoError(t, err)
			return kept
		}
		push(t, table, 5000)
		full := save()[0].StoredBytes
		for deltas := range 5 {
			push(t, table, 100)
			require.Len(t, save(), deltas+2, "small deltas go on")
		}
		for day := range 8 {
			table.SetDay(day) // which changes every row
			var held int64
			for _, info := range save() {
				held += info.StoredBytes
			}
			require.Less(t, held, 5*full/2, "day %d", day)
		}
	})
}

// A moody counter writes a delta only when it is set to.
type moody struct {
	counter
	writesDelta bool
}

func (m *moody) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	req.Delta = req.Delta && m.writesDelta
	return m.counter.Capture(ctx, req)
}

// A load of 4 opens 3, and with it the base of a part that 4 has in full.
func TestPruneFollowsEveryBaseThatALoadOpens(t *testing.T) {
	inMemory(t, func(t *testing.T, newFS func() fs.FS) {
		for _, skipVerify := range []bool{false, true} {
			fsys := newFS()
			tr := mustOpen(t, fsys, checkpoint.Options{Deltas: true})
			var a, b moody
			parts := []checkpoint.Part{{Name: "a", State: &a}, {Name: "b", State: &b}}
			for _, deltas := range [][2]bool{{false, false}, {false, false}, {false, true}, {true, false}} {
				a.writesDelta, b.writesDelta = deltas[0], deltas[1]
				_, err := tr.SaveCheckpoint(t.Context(), trainstatus.Status{}, parts...)
				require.NoError(t, err)
			}
			require.NoError(t, fsys.Remove(t.Context(), "ckpt-00000002"))

			store := checkpoint.Store{FS: fsys}
			_, err := store.Prune(t.Context(), checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{SkipVerify: skipVerify})
			require.NoError(t, err)
			info, err := store.Load(t.Context(), checkpoint.Newest, parts...)
			require.NoError(t, err)
			require.EqualValues(t, 1, info.Number)
		}
	})
}
