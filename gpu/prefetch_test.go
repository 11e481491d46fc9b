package gpu_test

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/internal/cachetest"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
)

type fetchCounter struct {
	*client.Sparse
	keys atomic.Int64
}

func (c *fetchCounter) Fetch(ctx context.Context, keys []uint64, rows []float32) error {
	c.keys.Add(int64(len(keys)))
	return c.Sparse.Fetch(ctx, keys, rows)
}

// trainPasses returns all that was pulled, and the table in the middle of each pass.
func trainPasses(t *testing.T, seed uint64, prefetch bool) (seen []float32, fetched int64) {
	ctx, random := t.Context(), rand.New(rand.NewPCG(seed, 0))
	options := cachetest.Options(nil)
	options.Prefetch = prefetch
	table := &fetchCounter{Sparse: remoteTable(t, ps.SparseConfig{Dim: cachetest.Dim, DecayRate: 0.5, DeleteThreshold: 0.3})}
	job := cachetest.Attach(t, nil, table, options)
	passes := cachetest.Batches(seed, options.Slots, 25, 60)
	allKeys := make([]uint64, 1300)
	for rank := range allKeys {
		allKeys[rank] = cachetest.Key(uint64(rank))
	}
	disturb := func() {
		var err error
		switch random.IntN(16) {
		case 0:
			_, err = table.Shrink(ctx)
		case 1:
			err = table.Push(ctx, allKeys[:1], []float32{0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1})
		case 2:
			err = table.Age(ctx, 1)
		}
		require.NoError(t, err)
	}

	require.NoError(t, job.QueuePass(ctx, passes[0].Keys...))
	for i, pass := range passes {
		if i+1 < len(passes) {
			require.NoError(t, job.QueuePass(ctx, passes[i+1].Keys...))
		}
		require.NoError(t, job.BeginPass(ctx))
		seen = append(seen, job.Train(pass)...)
		rows := make([]float32, len(allKeys)*table.Config().Layout().RowWidth)
		require.NoError(t, table.Peek(ctx, allKeys, rows))
		seen = append(seen, rows...)
		disturb()
		require.NoError(t, job.EndPass(ctx))
		if random.IntN(12) == 0 {
			require.NoError(t, job.SetDate(ctx, 2026, time.March, i+1))
		}
		disturb()
	}
	return seen, table.keys.Load()
}

func TestPrefetchChangesNoResult(t *testing.T) {
	var plainFetches, prefetchFetches int64
	for seed := range uint64(4) {
		want, without := trainPasses(t, seed, false)
		got, with := trainPasses(t, seed, true)
		cachetest.SameBits(t, want, got)
		plainFetches, prefetchFetches = plainFetches+without, prefetchFetches+with
	}
	require.Less(t, prefetchFetches, plainFetches*9/10)
}

func TestNewRefusesATableWithAdmission(t *testing.T) {
	_, err := gpu.New(remoteTable(t, ps.SparseConfig{AdmitAfter: 2}), gpu.Options{})
	require.ErrorContains(t, err, "admit_after")
}
