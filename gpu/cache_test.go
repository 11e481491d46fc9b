package gpu_test

import (
	"context"
	"fmt"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/internal/cachetest"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

// narrow is one slot whose rows are show, click, weight and one embedding value.
var narrow = gpu.Options{Slots: []gpu.Slot{{Dim: 1}}}

func touch(key uint64) cachetest.Batch { return cachetest.One([]uint64{key}, 1, 0, 0.25, 0) }

func TestHost(t *testing.T) {
	for _, threads := range []int{1, 2, 5} {
		t.Run(fmt.Sprint(threads, " threads"), func(t *testing.T) { cachetest.TestBackend(t, gpu.Host{Threads: threads}) })
	}
}

func TestCallsOutOfOrder(t *testing.T) {
	ctx, job, b := t.Context(), cachetest.NewJob(t, narrow), touch(1)
	require.ErrorContains(t, job.PullSparse(b.Keys, b.Blank()), "call BeginPass first")
	require.ErrorContains(t, job.PushSparseGrad(b.Keys, b.Gradients, 1), "call BeginPass first")
	require.ErrorContains(t, job.EndPass(ctx), "call BeginPass first")
	require.ErrorContains(t, job.BeginPass(ctx), "call QueuePass first")

	job.Begin(b)
	job.Train(b)
	require.NoError(t, job.QueuePass(ctx, []uint64{2}))
	require.ErrorContains(t, job.BeginPass(ctx), "call EndPass first")
	require.ErrorContains(t, job.SetDate(ctx, 2026, 1, 1), "call EndPass first")
	require.ErrorContains(t, job.PullSparseDevice(gpu.DeviceBatch{}), "host back end cannot use device pointers")
	job.End()
	require.EqualValues(t, 1, job.Row(1)[rowrule.Show])

	require.NoError(t, job.BeginPass(ctx), "the refused call kept the queued pass")
	job.Train(touch(2))
	require.NoError(t, job.Close())
	for _, err := range []error{job.QueuePass(ctx), job.BeginPass(ctx), job.PullSparse(b.Keys, b.Blank()), job.EndPass(ctx)} {
		require.ErrorContains(t, err, "closed")
	}
}

func TestQueueIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		options := narrow
		options.QueueDepth = 2
		job := cachetest.NewJob(t, options)
		queued := make(chan error, 10)
		go func() {
			keys := []uint64{0}
			for keys[0] = 1; keys[0] <= 4; keys[0]++ {
				queued <- job.QueuePass(t.Context(), keys)
			}
		}()
		synctest.Wait()
		require.Len(t, queued, 2)

		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		require.ErrorIs(t, job.QueuePass(ctx), context.DeadlineExceeded)

		require.NoError(t, job.BeginPass(t.Context()))
		job.Train(touch(1))
		synctest.Wait()
		require.Len(t, queued, 3)

		require.NoError(t, job.Close())
		for range 3 {
			require.NoError(t, <-queued)
		}
		require.ErrorContains(t, <-queued, "closed")
	})
}

func TestPassTooLarge(t *testing.T) {
	options := narrow
	options.Backend = gpu.Host{MemoryLimit: 200}
	job := cachetest.NewJob(t, options)
	require.NoError(t, job.QueuePass(t.Context(), []uint64{1, 2, 2, 3}))
	require.NoError(t, job.QueuePass(t.Context(), []uint64{1}))

	err := job.BeginPass(t.Context())
	require.ErrorIs(t, err, gpu.ErrTooLarge)
	require.ErrorContains(t, err, "a pass of 3 keys needs 268 B (268 bytes) on the host, which has 200 B available")
	require.Zero(t, job.Table.Stats().Rows, "nothing was fetched")
	require.NoError(t, job.BeginPass(t.Context()))
}

func TestSetDateAgesRows(t *testing.T) {
	ctx, job := t.Context(), cachetest.NewJob(t, narrow)
	require.NoError(t, job.SetDate(ctx, 2028, time.February, 27))
	job.Begin(touch(1), touch(2))
	job.Train(touch(1), touch(2))
	job.End()

	for range 2 {
		require.NoError(t, job.SetDate(ctx, 2028, time.March, 1))
	}
	job.Begin(touch(1), touch(2))
	job.Train(touch(1))
	job.End()
	require.Zero(t, job.Row(1)[rowrule.UnseenDays])
	require.EqualValues(t, 3, job.Row(2)[rowrule.UnseenDays])

	require.ErrorContains(t, job.SetDate(ctx, 2027, time.February, 29), "2027-02-29 is not a date")
	require.ErrorContains(t, job.SetDate(ctx, 27, time.March, 1), "0027-03-01 is not a date")
}

func TestBadOptions(t *testing.T) {
	with := func(settings map[string]float32) gpu.Options { return gpu.Options{Settings: settings} }
	for message, options := range map[string]gpu.Options{
		"mf_min_bound (1) must be below mf_max_bound (1)":  with(map[string]float32{"mf_min_bound": 1, "mf_max_bound": 1}),
		"min_bound (11) must be below max_bound (10)":      with(map[string]float32{"min_bound": 11}),
		`unknown setting "lr"; the settings are clk_coeff`: with(map[string]float32{"lr": 1}),
		"clk_coeff is NaN":                   with(map[string]float32{"clk_coeff": float32(math.NaN())}),
		"initial_g2sum (0) must be positive": with(map[string]float32{"initial_g2sum": 0}),
		"mf_learning_rate (-1)":              with(map[string]float32{"mf_learning_rate": -1}),
		"mf_initial_range (-1)":              with(map[string]float32{"mf_initial_range": -1}),
		"slot 3 has Dim 9":                   {Slots: []gpu.Slot{{ID: 3, Dim: 9}}},
		"slot ID 16777217":                   {Slots: []gpu.Slot{{ID: 1<<24 + 1}}},
		"65536 slots":                        {Slots: make([]gpu.Slot, 1<<16)},
		"QueueDepth -1":                      {QueueDepth: -1},
		"no Worker 2 among 2":                {Worker: 2, Workers: 2},
		"Threads (-1)":                       {Backend: gpu.Host{Threads: -1}},
	} {
		_, err := gpu.New(gpu.Local(cachetest.NewTable(t)), options)
		require.ErrorContains(t, err, message)
	}
	for message, config := range map[string]ps.SparseConfig{
		"state for adagrad and adam": {Embedding: ps.Rule{Kind: ps.AdamRule}},
		"geo table":                  {Mode: ps.Geo, Trainers: 1},
	} {
		table, err := ps.NewSparseTable(config, ps.Place{})
		require.NoError(t, err)
		_, err = gpu.New(gpu.Local(table), gpu.Options{})
		require.ErrorContains(t, err, message)
	}
}
