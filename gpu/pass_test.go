package gpu_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/internal/cachetest"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

var errOutage = errors.New("outage")

// A hookedTable runs each Fetch and WriteBack through a hook, if there is one.
type hookedTable struct {
	gpu.Table
	fetch, writeBack func(keys []uint64, call func() error) error
}

func (h *hookedTable) Fetch(ctx context.Context, keys []uint64, rows []float32) error {
	return through(h.fetch, keys, func() error { return h.Table.Fetch(ctx, keys, rows) })
}

func (h *hookedTable) WriteBack(ctx context.Context, keys []uint64, fetched, trained []float32) error {
	return through(h.writeBack, keys, func() error { return h.Table.WriteBack(ctx, keys, fetched, trained) })
}

func through(hook func([]uint64, func() error) error, keys []uint64, call func() error) error {
	if hook == nil {
		return call()
	}
	return hook(keys, call)
}

func hookedJob(t *testing.T, table *ps.SparseTable) (*cachetest.Job, *hookedTable) {
	hooks := &hookedTable{Table: gpu.Local(table)}
	return cachetest.Attach(t, table, hooks, narrow), hooks
}

func TestOnlyChangedRowsAreWrittenBack(t *testing.T) {
	job, hooks := hookedJob(t, cachetest.NewTable(t))
	var written []uint64
	hooks.writeBack = func(keys []uint64, call func() error) error {
		written = append(written, keys...)
		return call()
	}
	job.Begin(touch(1), touch(2), touch(3))
	job.Pull(touch(1))
	job.Train(touch(2))
	job.End()
	require.Equal(t, []uint64{2}, written)
}

func TestFailedFetchKeepsThePassQueued(t *testing.T) {
	job, hooks := hookedJob(t, cachetest.NewTable(t))
	hooks.fetch = func([]uint64, func() error) error { return errOutage }
	require.NoError(t, job.QueuePass(t.Context(), []uint64{1}))
	require.NoError(t, job.QueuePass(t.Context(), []uint64{2}))
	require.ErrorIs(t, job.BeginPass(t.Context()), errOutage)
	require.False(t, job.InPass())

	hooks.fetch = nil
	require.NoError(t, job.BeginPass(t.Context()))
	job.Train(touch(1))
}

// Rows this wide make a pass of 625 keys go back in three calls.
func wideTable(t *testing.T) *ps.SparseTable {
	table, err := ps.NewSparseTable(ps.SparseConfig{Dim: 1024}, ps.Place{})
	require.NoError(t, err)
	return table
}

func TestFailedWriteBackCountsEachUpdateOnce(t *testing.T) {
	b := cachetest.One(make([]uint64, 625), slices.Repeat([]float32{1, 0, 0.25, 0}, 625)...)
	for i := range b.Keys[0] {
		b.Keys[0][i] = uint64(1 + i)
	}
	for _, c := range []struct {
		failing          int
		arrives, restart bool
	}{{0, false, false}, {1, true, false}, {2, true, true}, {1, false, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			job, hooks := hookedJob(t, wideTable(t))
			saver := cachetest.OpenSaver(t, memfs.NewDisk(), checkpoint.Options{Deltas: true})
			job.Begin(b)
			job.Train(b)
			if c.restart {
				job.Save(saver)
			}
			calls := 0
			hooks.writeBack = func(_ []uint64, call func() error) error {
				if calls++; calls != 1+c.failing {
					return call()
				}
				if c.arrives {
					assert.NoError(t, call())
				}
				return errOutage
			}
			require.ErrorIs(t, job.EndPass(t.Context()), errOutage)
			require.ErrorContains(t, job.PushSparseGrad(b.Keys, b.Gradients, 1), "call EndPass again")

			// Another cache trains key 1, so that it no longer looks written.
			other, _ := hookedJob(t, job.Table)
			other.Begin(touch(1))
			other.Train(cachetest.One([]uint64{1}, 10, 0, 0, 0))
			other.End()

			if c.restart {
				job.Save(saver)
				job, _ = hookedJob(t, wideTable(t))
				job.Load(saver)
			}
			require.NoError(t, job.EndPass(t.Context()))
			require.EqualValues(t, 11, job.Row(1)[rowrule.Show])
			for _, key := range b.Keys[0][1:] {
				require.EqualValues(t, 1, job.Row(key)[rowrule.Show], "key %d", key)
			}
		})
	}
}

func TestTwoCachesAddTheirUpdates(t *testing.T) {
	options := narrow
	options.Settings = map[string]float32{"mf_create_thresholds": 0}
	first := cachetest.NewJob(t, options)
	second := cachetest.Attach(t, first.Table, gpu.Local(first.Table), options)
	a, b := cachetest.One([]uint64{9}, 1, 1, 0.5, 0.25), cachetest.One([]uint64{9}, 2, 0, -0.125, 1)

	first.Begin(a)
	second.Begin(b)
	initial := first.Train(a, a)[4+3] // the embedding as the first push created it
	second.Train(b, b)
	x, y := first.Pull(a)[0], second.Pull(b)[0]
	first.End()
	second.End()

	row := first.Row(9)[rowrule.Show:]
	require.Equal(t, []float32{6, 2}, row[:2])
	require.InDelta(t, x[2]+y[2], row[2], 1e-7)
	require.InDelta(t, x[3]+y[3]-initial, row[3], 1e-7)
}

func TestConcurrentCachesLoseNoShow(t *testing.T) {
	const caches, passes, trainers = 3, 20, 2
	table := cachetest.NewTable(t)
	var job *cachetest.Job
	var all sync.WaitGroup
	for range caches {
		job, _ = hookedJob(t, table)
		cache, b := job.Cache, touch(1)
		all.Go(func() {
			for range passes {
				assert.NoError(t, cache.QueuePass(t.Context(), b.Keys...))
				assert.NoError(t, cache.BeginPass(t.Context()))
				var pushes sync.WaitGroup
				for range trainers {
					pushes.Go(func() { assert.NoError(t, cache.PushSparseGrad(b.Keys, b.Gradients, 1)) })
				}
				pushes.Wait()
				assert.NoError(t, cache.EndPass(t.Context()))
			}
		})
	}
	all.Wait()
	require.EqualValues(t, caches*passes*trainers, job.Row(1)[rowrule.Show])
}
