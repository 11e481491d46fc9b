package ps_test

// The inputs and results here are those of PaddlePaddle's own tests.

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

func TestPaddleDensePullSetPush(t *testing.T) {
	table := newDense(t, ps.DenseConfig{Size: 100, Initializer: "fill_constant&1.0", LearningRate: 1})
	require.Equal(t, repeat(100, 1), weights(t, table))

	count := series(100, func(i int) float32 { return float32(i) })
	require.NoError(t, table.Set(count))
	require.Equal(t, count, weights(t, table))

	require.NoError(t, table.Push(0, repeat(100, 1)))
	require.Equal(t, series(100, func(i int) float32 { return float32(i - 1) }), weights(t, table))
}

func pushTwoTrainers(t *testing.T, table *ps.DenseTable) {
	for trainer := range 2 {
		require.NoError(t, table.Push(trainer, series(10, func(k int) float32 { return float32(10+trainer) + 0.1*float32(k) })))
	}
}

func TestPaddleDenseSGD(t *testing.T) {
	table := newDense(t, ps.DenseConfig{Size: 10, Initializer: "gaussian_random&0&0.0&1.0", LearningRate: 1})
	before := weights(t, table)
	pushTwoTrainers(t, table)
	require.InDeltaSlice(t, series(10, func(k int) float32 { return before[k] - (21 + 0.2*float32(k)) }), weights(t, table), 1e-5)
}

func TestPaddleDenseAdamD2Sum(t *testing.T) {
	table := newDense(t, ps.DenseConfig{Size: 10, Optimizer: ps.AdamD2Sum, LearningRate: 5e-6})
	pushTwoTrainers(t, table)
	state := table.State()
	require.InEpsilonSlice(t, []float32{-1.4941e-7, 1.9999, 220.99, 0.209}, []float32{state[0], state[10], state[20], state[30]}, 5e-5)
}

// trainEmbedding pushes the gradients 1 to 10 to an embedding of zeros.
func trainEmbedding(t *testing.T, rule ps.Rule) (embedding, state []float32) {
	rule.LearningRate, rule.InitialRange = 0.1, f32(0)
	table := newSparse(t, ps.SparseConfig{Dim: 10, Embedding: rule})
	for range 2 { // the first creates the embedding
		require.NoError(t, table.Push(0, []uint64{7}, []float32{0, 1, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}))
	}
	row, layout := fetch(t, table, 7), table.Layout()
	return row[rowrule.Embedding:layout.WeightState], row[layout.EmbeddingState:]
}

func timesGradient(factor float32) []float32 {
	return series(10, func(i int) float32 { return factor * float32(i+1) })
}

func TestPaddleNaiveRule(t *testing.T) {
	embedding, state := trainEmbedding(t, ps.Rule{Kind: ps.NaiveRule})
	requireNear(t, timesGradient(-0.1), embedding)
	require.Empty(t, state)
}

func TestPaddleAdaGradRule(t *testing.T) {
	embedding, state := trainEmbedding(t, ps.Rule{Kind: ps.AdaGradRule, InitialG2Sum: f32(0.2)})
	requireNear(t, timesGradient(-0.1), embedding)
	require.Equal(t, []float32{38.5}, state)
}

func TestPaddleAdamRule(t *testing.T) {
	embedding, state := trainEmbedding(t, ps.Rule{Kind: ps.AdamRule})
	requireNear(t, slices.Concat([]float32{-0.0999999642}, repeat(6, -0.099999994), []float32{-0.100000001, -0.100000009, -0.100000001}), embedding)
	requireNear(t, timesGradient(0.100000024), state[:10])
	requireNear(t, series(10, func(i int) float32 { return 0.000999987125 * float32((i+1)*(i+1)) }), state[10:20])
	requireNear(t, []float32{0.809999943, 0.998001039}, state[20:])
}

func accessorConfig() ps.SparseConfig {
	return ps.SparseConfig{
		Dim: 8, NonClickCoeff: f32(0.2), ClickCoeff: f32(1), DecayRate: 0.99, DeleteThreshold: 0.8,
		BaseThreshold: 0.5, DeltaThreshold: 0.2,
		Weight:    ps.Rule{Kind: ps.StdAdaGradRule, LearningRate: 0.1, InitialRange: f32(0.3)},
		Embedding: ps.Rule{Kind: ps.NaiveRule, LearningRate: 0.1, InitialRange: f32(0.3)},
	}
}

// countingRow is the row whose fields are 0 to 14 in PaddlePaddle's order.
func countingRow() []float32 { return []float32{0, 1, 2, 8, 3, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 6} }

func TestPaddleScore(t *testing.T) {
	table := newSparse(t, accessorConfig())
	require.NoError(t, table.Push(0, []uint64{1}, append([]float32{0, 10, 6}, repeat(9, 0)...)))
	requireNear(t, []float32{6.8}, fetch(t, table, 1)[rowrule.DeltaScore:][:1])
}

func TestPaddleShrink(t *testing.T) {
	table, row := newSparse(t, accessorConfig()), countingRow()
	require.NoError(t, setRows(table, []uint64{1}, row))
	require.Zero(t, table.Shrink())
	requireNear(t, []float32{2.97, 3.96}, pull(t, table, 1)[:2])

	row[rowrule.UnseenDays] = 1000
	require.NoError(t, setRows(table, []uint64{1}, row))
	require.EqualValues(t, 1, table.Shrink())
	require.Zero(t, table.Stats().Rows)
}

func TestPaddleSaveModes(t *testing.T) {
	for _, kind := range []ps.ExportKind{ps.BaseExport, ps.DeltaExport} {
		table := newSparse(t, accessorConfig())
		require.NoError(t, setRows(table, []uint64{1}, countingRow()))
		require.Equal(t, []uint64{1}, keysOf(storedRows(t, saved(t, table))))
		require.Equal(t, []uint64{1}, keysOf(storedRows(t, exported(t, table, kind))))
	}
}

func TestPaddleRowWithoutEmbedding(t *testing.T) {
	table := newSparse(t, accessorConfig())
	require.NoError(t, setRows(table, []uint64{1}, slices.Concat([]float32{0, 1, 2, 0, 3, 4, 5}, repeat(8, 0), []float32{6})))
	require.Equal(t, append([]float32{3, 4, 5}, repeat(8, 0)...), pull(t, table, 1))
}

// Paddle's own vector has an initial_g2sum of 0, and so a weight of -10. Such a push is refused here.
func TestPaddleUpdate(t *testing.T) {
	table := newSparse(t, accessorConfig())
	for i := 1; i <= 10; i++ {
		k, keys := float32(i), []uint64{uint64(i)}
		require.NoError(t, table.Set(keys, repeat(11, 0)))
		require.NoError(t, table.Push(0, keys, repeat(12, k)))
		requireNear(t, slices.Concat([]float32{k, 0, k, 8, k, k, -0.1}, repeat(8, -0.1*k), []float32{1}), fetch(t, table, keys...))
	}
}

func TestPaddleSparseTable(t *testing.T) {
	naive := ps.Rule{Kind: ps.NaiveRule, LearningRate: 0.1, InitialRange: f32(0.3)}
	table := newSparse(t, ps.SparseConfig{Dim: 8, EmbeddingThreshold: 5, NonClickCoeff: f32(0.2), Weight: naive, Embedding: naive})
	for trainer := range 2 {
		require.NoError(t, table.Push(trainer, firstKeys(5), series(60, func(i int) float32 { return 0.1 * float32(i) })))
	}
	for j := range 5 {
		values, field := pull(t, table, uint64(j)), float32(12*j)
		requireNear(t, []float32{0.2 * (field + 1), 0.2 * (field + 2), -0.02 * (field + 3)}, values[:3])
		if j <= 1 {
			require.Equal(t, repeat(8, 0), values[3:])
		} else {
			require.NotContains(t, values[3:], float32(0))
			require.InDeltaSlice(t, repeat(8, 0), values[3:], 0.3)
		}
	}
}

func TestPaddleSparseAccessor(t *testing.T) {
	naive := ps.Rule{Kind: ps.NaiveRule, LearningRate: 1, InitialRange: f32(0.3)}
	table := newSparse(t, ps.SparseConfig{Dim: 9, OmitCounts: true, Weight: naive, Embedding: naive})
	require.NoError(t, table.Push(0, firstKeys(10), repeat(130, 1)))
	a := pull(t, table, firstKeys(10)...)
	require.NoError(t, table.Push(0, firstKeys(10), repeat(130, 1)))
	require.Equal(t, series(100, func(i int) float32 { return a[i] - 1 }), pull(t, table, firstKeys(10)...))
}
