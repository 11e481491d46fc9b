package cachetest

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

// Reference is the back end that all others must match.
var Reference = gpu.Host{Threads: 1}

// TestBackend checks everything that a back end promises.
func TestBackend(t *testing.T, backend gpu.Backend) {
	t.Run("PaddleExample", func(t *testing.T) { testPaddleExample(t, backend) })
	t.Run("Widths", func(t *testing.T) { testWidths(t, backend) })
	t.Run("MatchesTable", func(t *testing.T) {
		testMatchesTable(t, backend, ps.SparseConfig{Dim: Dim, Seed: 7, EmbeddingThreshold: 10})
		testMatchesTable(t, backend, ps.SparseConfig{
			Dim: Dim, Seed: 8, NoShowScale: true, RandomWeight: true, NonClickCoeff: new(float32(0.4)), ClickCoeff: new(float32(2)),
			Weight:    ps.Rule{LearningRate: ps.Zero, InitialRange: new(float32(0.5))},
			Embedding: ps.Rule{LearningRate: 0.7, InitialG2Sum: new(float32(0.2)), InitialRange: new(float32(0.1)), MinBound: -0.2, MaxBound: 0.3},
		})
	})
	t.Run("MatchesReference", func(t *testing.T) { MatchReference(t, backend, 3000) })
	t.Run("BadBatches", func(t *testing.T) { testBadBatches(t, backend) })
	t.Run("LargestSum", func(t *testing.T) { testLargestSum(t, backend) })
	t.Run("Empty", func(t *testing.T) { testEmpty(t, backend) })
}

// One returns a batch of one slot.
func One(keys []uint64, gradients ...float32) Batch {
	return Batch{[][]uint64{keys}, [][]float32{gradients}}
}

func testPaddleExample(t *testing.T, backend gpu.Backend) {
	job := NewJob(t, gpu.Options{Backend: backend, Slots: []gpu.Slot{{ID: 5, Dim: 1}}, Settings: map[string]float32{"mf_create_thresholds": 10}})
	b := One([]uint64{42}, 1, 0, 0.01, 0.01)
	job.Begin(b)
	require.NoError(t, job.PushSparseGrad(b.Keys, b.Gradients, 32))
	job.End()

	row := job.Row(42)
	require.InEpsilon(t, -0.016, row[rowrule.Weight], 1e-6)
	require.InEpsilon(t, 0.1024, row[job.Table.Layout().WeightState], 1e-6)
	require.InEpsilon(t, 0.1, row[rowrule.DeltaScore], 1e-6)
	require.EqualValues(t, 5, row[rowrule.Slot])
	require.Zero(t, row[rowrule.Dim], "a score of 0.1 is below the threshold of 10")
}

func testWidths(t *testing.T, backend gpu.Backend) {
	job := NewJob(t, gpu.Options{
		Backend:  backend,
		Slots:    []gpu.Slot{{ID: 1, Dim: 1}, {ID: 2, Dim: 2}},
		Settings: map[string]float32{"mf_create_thresholds": 2, "mf_learning_rate": 100, "mf_max_bound": 0.5},
	})
	const narrow, both, rare = 10, 20, 30
	nan := float32(math.NaN())
	b := Batch{
		Keys: [][]uint64{{narrow, 0, both, narrow}, {both, rare}},
		Gradients: [][]float32{
			{1, 1, 0, -1 /**/, 0, nan, nan, nan /**/, 1, 1, 0, 1 /**/, 1, 1, 0, -1},
			{1, 1, 0, 1, -1 /**/, 1, 0, 0, 1, 1},
		},
	}
	job.Begin(b)
	job.Train(b)
	created := job.Pull(b)
	require.Equal(t, []float32{2, 2, 0}, created[0][:3])
	require.NotZero(t, created[0][3])
	require.InDelta(t, 0, created[0][3], 1e-4, "the push that creates an embedding does not train it")

	job.Train(b)
	require.Equal(t, [][]float32{
		{4, 4, 0, 0.5 /**/, 0, 0, 0, 0 /**/, 4, 4, 0, -10 /**/, 4, 4, 0, 0.5},
		{4, 4, 0, -10, 0.5 /**/, 2, 0, 0, 0, 0},
	}, job.Pull(b))
	job.End()
	require.EqualValues(t, 3, job.Table.Stats().Rows, "padding has no row")
	require.EqualValues(t, 1, job.Row(narrow)[rowrule.Dim])
	require.EqualValues(t, 2, job.Row(both)[rowrule.Dim], "the widest slot sets the width")
	require.EqualValues(t, 1, job.Row(both)[rowrule.Slot], "the first slot is recorded")
}

// testMatchesTable trains one table through a cache, with every pass queued
// before the first begins, and another directly. Gradients are multiples of
// 2⁻¹², so their sums are exact in any arithmetic.
func testMatchesTable(t *testing.T, backend gpu.Backend, config ps.SparseConfig) {
	const width = engine.Embedding + Dim
	direct, err := ps.NewSparseTable(config, ps.Place{})
	require.NoError(t, err)
	cached, err := ps.NewSparseTable(config, ps.Place{})
	require.NoError(t, err)
	job := Attach(t, cached, gpu.Local(cached), gpu.Options{Backend: backend})

	random := rand.New(rand.NewPCG(1, 2))
	passes := make([][]Batch, 3)
	for i := range passes {
		passes[i] = Batches(uint64(i), []gpu.Slot{{Dim: Dim}}, 3, 500)
		require.NoError(t, job.QueuePass(t.Context(), KeysOf(passes[i]...)...))
	}
	for _, batches := range passes {
		require.NoError(t, job.BeginPass(t.Context()))
		for _, b := range batches {
			merged := map[uint64][]float32{}
			for k, key := range b.Keys[0] {
				if merged[key] == nil {
					merged[key] = make([]float32, ps.PushShow+width)
				}
				row := b.Gradients[0][k*width:][:width]
				row[engine.Show] = 1
				for column := range row {
					scale := float32(1)
					if column >= engine.Weight {
						row[column], scale = float32(random.IntN(2001)-1000)/4096, BatchSize
					}
					merged[key][ps.PushShow+column] += row[column] * scale
				}
			}
			delete(merged, 0)
			for key, push := range merged {
				require.NoError(t, direct.Push(0, []uint64{key}, push))
			}
			job.Train(b)
		}
		SameBits(t, Contents(t, direct), job.End())
	}
}

// MatchReference compares every pulled value, and the table after every pass.
func MatchReference(t *testing.T, backend gpu.Backend, perSlot int) {
	want, got := NewJob(t, Options(Reference)), NewJob(t, Options(backend))
	for pass := range uint64(2) {
		batches := Batches(pass, Options(nil).Slots, 3, perSlot)
		want.Begin(batches...)
		got.Begin(batches...)
		SameBits(t, want.Train(batches...), got.Train(batches...))

		// A push need not repeat the keys of the last pull.
		for _, job := range []*Job{want, got} {
			require.NoError(t, job.PushSparseGrad(batches[0].Keys, batches[0].Gradients, 1))
		}
		SameBits(t, want.End(), got.End())
	}
}

func testBadBatches(t *testing.T, backend gpu.Backend) {
	const slot, index, width = 1, 5, engine.Embedding + Dim
	set := func(column int, value float64) func(*Batch) {
		return func(b *Batch) { b.Gradients[slot][index*width+column] = float32(value) }
	}
	const notFinite, noShow = "key 99, at keys[1][5], has a value that is not finite", "key 99, at keys[1][5], has a show that is not positive"
	cases := []struct {
		spoil   func(*Batch)
		message string
	}{
		{func(b *Batch) { b.Keys[slot][index], b.Keys[slot][index+9] = 98, 97 }, "key 98, at keys[1][5], is not in this pass"},
		{set(engine.Show, 0), noShow},
		{set(engine.Show, -1), noShow},
		{set(engine.Show, 1e-7), noShow},
		{set(engine.Show, math.NaN()), notFinite},
		{set(engine.Click, math.Inf(1)), notFinite},
		{set(engine.Weight, math.Inf(-1)), notFinite},
		{set(width-1, math.NaN()), notFinite},
		{set(width-1, 1e12), notFinite},
		{func(b *Batch) { b.Gradients[slot] = b.Gradients[slot][1:] }, "11 each"},
		{func(b *Batch) { b.Keys = b.Keys[1:] }, "it has 3 slots, but the cache has 4"},
		{func(b *Batch) { b.Gradients = nil }, "keys for 4 slots but values for 0"},
	}
	fresh := func() Batch {
		b := Batches(3, Options(nil).Slots, 1, 1500)[0]
		b.Keys[slot][index] = 99
		return b
	}
	good := fresh()
	want, got := NewJob(t, Options(Reference)), NewJob(t, Options(backend))
	want.Begin(good)
	got.Begin(good)
	SameBits(t, want.Train(good), got.Train(good))
	for i, c := range cases {
		bad := fresh()
		c.spoil(&bad)
		err := got.PushSparseGrad(bad.Keys, bad.Gradients, BatchSize)
		require.ErrorIs(t, err, gpu.ErrBadBatch, "case %d", i)
		require.ErrorContains(t, err, c.message, "case %d", i)
		if i == 0 {
			require.ErrorContains(t, got.PullSparse(bad.Keys, bad.Blank()), c.message)
			require.ErrorContains(t, got.PushSparseGrad(bad.Keys, bad.Gradients, BatchSize), c.message)
		}
	}
	require.ErrorContains(t, got.PushSparseGrad(good.Keys, good.Gradients, 0), "batch size 0")

	SameBits(t, want.Train(good), got.Train(good))
	SameBits(t, want.End(), got.End())
}

// testLargestSum fills a batch with one key and the largest value allowed.
func testLargestSum(t *testing.T, backend gpu.Backend) {
	const keys, limit = 1<<10 - 1, 1 << 21
	job := NewJob(t, gpu.Options{Backend: backend, Slots: []gpu.Slot{{Dim: 1}}})
	batch := func(show float32) Batch {
		return One(slices.Repeat([]uint64{1}, keys), slices.Repeat([]float32{show, 0, 0, 0}, keys)...)
	}
	job.Begin(batch(1))
	require.ErrorContains(t, job.PushSparseGrad(batch(limit).Keys, batch(limit).Gradients, 1), "not within ±2097152")
	job.Train(batch(limit - 1))
	require.Equal(t, float32(keys*(limit-1)), job.Pull(batch(1))[0][engine.Show])
}

func testEmpty(t *testing.T, backend gpu.Backend) {
	job := NewJob(t, gpu.Options{Backend: backend, Slots: []gpu.Slot{{Dim: 1}}})
	job.Begin()
	require.Empty(t, job.Train(One(nil)))
	require.Equal(t, []float32{0, 0, 0, 0}, job.Train(One([]uint64{0}, 1, 1, 1, 1)))
	require.ErrorIs(t, job.PullSparse([][]uint64{{1}}, [][]float32{make([]float32, 4)}), gpu.ErrBadBatch)
	require.Empty(t, job.End())
}
