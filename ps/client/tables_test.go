package client_test

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/internal/jobtest"
	"github.com/ckpt/ckpt/ps/server"
)

func TestPaddleDenseVector(t *testing.T) {
	opts := server.Options{Dense: map[string]ps.DenseConfig{
		"dense": {Size: 100, Initializer: "fill_constant&1.0", Optimizer: ps.SGD, LearningRate: 1},
	}}
	for _, servers := range []int{1, 3} {
		job := jobtest.Start(t, servers, opts)
		c := job.Dial(0)
		require.Equal(t, filled(100, 1), pullDense(t, c))
		require.NoError(t, denseOf(t, c).Set(t.Context(), series[float32](100, 0)))
		require.Equal(t, series[float32](100, 0), pullDense(t, c))
		require.NoError(t, denseOf(t, c).Push(t.Context(), filled(100, 1)))
		require.Equal(t, series[float32](100, -1), pullDense(t, c))

		require.NoError(t, c.Stop(t.Context()))
		for i := range servers {
			require.NoError(t, job.Wait(i))
		}
		require.Equal(t, series[float32](100, -1), pullDense(t, jobtest.StartOn(t, job.Root, 2, opts).Dial(0)), "Stop saves")
	}
}

func TestPaddleSparseVector(t *testing.T) {
	rule := ps.Rule{Kind: ps.NaiveRule, LearningRate: 1, InitialRange: new(float32(0.3))}
	opts := server.Options{Sparse: map[string]ps.SparseConfig{"sparse": {Dim: 9, OmitCounts: true, Weight: rule, Embedding: rule}}}
	eachTransport(t, opts, func(t *testing.T, c *client.Client) {
		keys := series[uint64](10, 0)
		require.NoError(t, sparseOf(t, c).Push(t.Context(), keys, filled(130, 1)))
		before := pullSparse(t, c, keys)
		require.NoError(t, sparseOf(t, c).Push(t.Context(), keys, filled(130, 1)))
		after := pullSparse(t, c, keys)
		require.Len(t, after, 100)
		for i := range after {
			require.Equal(t, before[i]-1, after[i])
		}
	})
}

// The reference is one local table that is given the merged batches.
func TestSparseMatchesALocalTable(t *testing.T) {
	config := ps.SparseConfig{Dim: 4, Seed: 7, DecayRate: 0.5, DeleteThreshold: 0.3}
	layout := config.Layout()
	opts := server.Options{Sparse: map[string]ps.SparseConfig{"sparse": config}, MaxMessageBytes: 64 << 10}
	eachTransport(t, opts, func(t *testing.T, c *client.Client) {
		ctx, remote, random := t.Context(), sparseOf(t, c), rand.New(rand.NewPCG(1, 2))
		local, err := ps.NewSparseTable(config, ps.Place{})
		require.NoError(t, err)

		var keys []uint64
		for _, size := range []int{0, 1, 100, 20_000} { // the last takes several messages
			keys = make([]uint64, size)
			gradients := make([]float32, 0, size*layout.PushWidth)
			merged := map[uint64][]float32{}
			for i := range keys {
				keys[i] = math.MaxUint64 - random.Uint64N(uint64(size))<<40
				row := []float32{float32(i % 26), 1, float32(random.IntN(2)), random.Float32(), random.Float32(), 0, -1, 1}
				gradients = append(gradients, row...)
				if sum, ok := merged[keys[i]]; ok {
					for j := 1; j < len(row); j++ {
						row[j] += sum[j]
					}
					row[0] = sum[0]
				}
				merged[keys[i]] = row
			}
			require.NoError(t, remote.Push(ctx, keys, gradients))
			for key, row := range merged {
				require.NoError(t, local.Push(0, []uint64{key}, row))
			}
		}
		require.NoError(t, remote.SetDay(ctx, 100))
		require.NoError(t, remote.SetDay(ctx, 102))
		require.NoError(t, remote.Age(ctx, 1))
		local.Age(3)
		deleted, err := remote.Shrink(ctx)
		require.NoError(t, err)
		require.Equal(t, local.Shrink(), deleted)
		require.Positive(t, deleted)
		stats, err := c.Stats(ctx)
		require.NoError(t, err)
		require.Equal(t, local.Stats().Rows, stats["sparse"].Rows)

		want := make([]float32, len(keys)*layout.PullWidth)
		require.NoError(t, local.Pull(keys, want))
		require.True(t, slices.Equal(want, pullSparse(t, c, keys)))
		wantRows, rows := make([]float32, len(keys)*layout.RowWidth), make([]float32, len(keys)*layout.RowWidth)
		require.NoError(t, local.Fetch(keys, wantRows))
		require.NoError(t, remote.Fetch(ctx, keys, rows))
		require.True(t, slices.Equal(wantRows, rows))
	})
}

func TestSetWriteBackAndClear(t *testing.T) {
	opts := counters(ps.Async, 1)
	opts.Dense["dense"] = ps.DenseConfig{Size: 2, LearningRate: 1} // leaves a server with no share
	eachTransport(t, opts, func(t *testing.T, c *client.Client) {
		ctx, sparse, dense := t.Context(), sparseOf(t, c), denseOf(t, c)
		require.NoError(t, sparse.Set(ctx, []uint64{1, 2, 1}, series[float32](15, 1)))
		require.Equal(t, append(series[float32](5, 11), series[float32](5, 6)...), pullSparse(t, c, []uint64{1, 2}))

		width := sparse.Config().Layout().RowWidth
		fetched := make([]float32, len(countedKeys)*width)
		require.NoError(t, sparse.Fetch(ctx, countedKeys, fetched))
		trained := slices.Clone(fetched)
		for i := range countedKeys {
			trained[i*width+rowrule.Show] = float32(100 + i)
		}
		require.NoError(t, sparse.WriteBack(ctx, countedKeys, fetched, trained))
		require.NoError(t, sparse.Fetch(ctx, countedKeys, fetched))
		require.Equal(t, trained, fetched)

		require.NoError(t, dense.SetRateScale(ctx, 0.5))
		require.NoError(t, dense.Push(ctx, []float32{2, 4}))
		require.Equal(t, []float32{-1, -2}, pullDense(t, c))

		require.NoError(t, sparse.Clear(ctx))
		require.NoError(t, dense.Clear(ctx))
		require.Equal(t, filled(5, 0), pullSparse(t, c, []uint64{1}))
		require.Equal(t, filled(2, 0), pullDense(t, c))
	})
}

func TestGeo(t *testing.T) {
	job := jobtest.Start(t, 2, server.Options{Trainers: 2, Sparse: map[string]ps.SparseConfig{"sparse": {Dim: 1, Mode: ps.Geo, Trainers: 2}}})
	first, second := sparseOf(t, job.Dial(0)), sparseOf(t, job.Dial(1))
	require.NoError(t, first.Push(t.Context(), []uint64{5, 6, 5, 7}, []float32{1, 2, 3, 4}))
	for _, table := range []*client.Sparse{first, second} {
		keys, values, err := table.PullGeo(t.Context())
		require.NoError(t, err)
		got := map[uint64]float32{}
		for i, key := range keys {
			got[key] = values[i]
		}
		require.Equal(t, map[uint64]float32{5: 4, 6: 2, 7: 4}, got)
		keys, _, err = table.PullGeo(t.Context())
		require.NoError(t, err)
		require.Empty(t, keys)
	}
}

func TestAsyncCalls(t *testing.T) {
	eachTransport(t, counters(ps.Async, 1), func(t *testing.T, c *client.Client) {
		ctx, dense, sparse := t.Context(), denseOf(t, c), sparseOf(t, c)
		for range 100 {
			gradient, keys := filled(denseSize, 1), slices.Clone(countedKeys)
			rows := slices.Repeat([]float32{0, 1, 0, 0, 0, 0}, len(keys))
			_, err := dense.PushAsync(ctx, gradient)
			require.NoError(t, err)
			_, err = sparse.PushAsync(ctx, keys, rows)
			require.NoError(t, err)
			clear(gradient) // the arguments are the caller's again
			clear(keys)
			clear(rows)
		}
		require.NoError(t, c.Flush(ctx))
		requireCounts(t, c, 100, 100)

		weights, values := make([]float32, denseSize), make([]float32, 5)
		pending, err := dense.PullAsync(ctx, weights)
		require.NoError(t, err)
		_, err = sparse.PullAsync(ctx, []uint64{3}, values)
		require.NoError(t, err)
		require.NoError(t, pending.Wait(ctx))
		require.Equal(t, filled(denseSize, 100), weights)
		require.NoError(t, c.Flush(ctx))
		require.EqualValues(t, 100, values[0])
	})
}

func TestAFailedAsyncPushStopsTheNextSave(t *testing.T) {
	c := jobtest.Start(t, 2, counters(ps.Async, 1)).Dial(0)
	jobtest.Load(t, c)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for started := false; !started; { // a cancelled call may also fail at once
		_, err := denseOf(t, c).PushAsync(cancelled, filled(denseSize, 1))
		started = err == nil
	}
	_, err := c.Save(t.Context(), at(1))
	require.ErrorIs(t, err, context.Canceled)
}

func TestBadCallsChangeNothing(t *testing.T) {
	eachTransport(t, counters(ps.Async, 1), func(t *testing.T, c *client.Client) {
		ctx, dense, sparse := t.Context(), denseOf(t, c), sparseOf(t, c)
		require.NoError(t, count(t, c))
		lastIs := func(values []float32, last float64) []float32 {
			values[len(values)-1] = float32(last)
			return values
		}
		rows := func() []float32 { return filled(6*len(countedKeys), 1) }
		wholeRows := filled(2*sparse.Config().Layout().RowWidth, 0)
		_, noDense := c.Dense("sparse")
		_, noSparse := c.Sparse("../x")
		_, noExports := sparse.Export(ctx, ps.BaseExport)
		for name, err := range map[string]error{
			"unknown dense table":  noDense,
			"unknown sparse table": noSparse,
			"no root for exports":  noExports,
			"short gradient":       dense.Push(ctx, filled(denseSize-1, 1)),
			"short buffer":         dense.Pull(ctx, nil),
			"NaN gradient":         dense.Push(ctx, lastIs(filled(denseSize, 1), math.NaN())),
			"infinite weight":      dense.Set(ctx, lastIs(filled(denseSize, 1), math.Inf(1))),
			"NaN scale":            dense.SetRateScale(ctx, float32(math.NaN())),
			"short rows":           sparse.Push(ctx, countedKeys, rows()[1:]),
			"NaN row":              sparse.Push(ctx, countedKeys, lastIs(rows(), math.NaN())),
			"sum overflows":        sparse.Push(ctx, []uint64{1, 2, 1}, slices.Repeat([]float32{0, 1, 0, 3e38, 0, 0}, 3)),
			"row overflows":        sparse.Push(ctx, countedKeys, lastIs(rows(), 1e30)),
			"weight overflows":     dense.Push(ctx, lastIs(filled(denseSize, 1), 3e38)),
			"no shows":             sparse.Push(ctx, []uint64{1, 2, 3}, append(filled(12, 1), filled(6, 0)...)),
			"repeated write-back":  sparse.WriteBack(ctx, []uint64{1, 1}, wholeRows, wholeRows),
			"negative age":         sparse.Age(ctx, -1),
			"unknown trainer":      c.Send(ctx, 1, nil),
		} {
			require.ErrorIs(t, err, client.ErrRefused, name)
		}
		requireCounts(t, c, 1, 1)
	})
}
