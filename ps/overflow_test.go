package ps_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

// anySize is a positive float32 of any exponent, and often the largest.
func anySize(random *rand.Rand) float32 {
	return float32(min(math.Ldexp(1+random.Float64(), random.IntN(290)-149), math.MaxFloat32))
}

// A negative gradient raises a weight, so one at its lower bound got there as a NaN.
func TestNoPushRuinsARow(t *testing.T) {
	random, keys := rand.New(rand.NewPCG(1, 1)), []uint64{1}
	taken, refused := 0, 0
	for range 300 {
		kinds := []ps.RuleKind{ps.NaiveRule, ps.AdaGradRule, ps.StdAdaGradRule, ps.AdamRule}
		rule := ps.Rule{Kind: kinds[random.IntN(4)], LearningRate: []float32{0, ps.Zero, anySize(random)}[random.IntN(3)]}
		rule.InitialG2Sum, rule.Epsilon = f32(anySize(random)*float32(min(random.IntN(9), 1))), max(anySize(random), 1e-44)
		config := ps.SparseConfig{Dim: 1, Mode: []ps.Mode{ps.Async, ps.Sync, ps.Geo}[random.IntN(3)], NoShowScale: random.IntN(2) == 0}
		if config.Mode != ps.Geo {
			config.Weight, config.Embedding = rule, rule
		}
		table := newSparse(t, config)
		for range 30 {
			push := []float32{0, anySize(random), anySize(random), -anySize(random), -anySize(random)}
			before := fetch(t, table, keys...)
			err := table.Push(0, keys, push[len(push)-table.Layout().PushWidth:])
			table.Step()
			row := fetch(t, table, keys...)
			if err != nil {
				require.Equal(t, before, row)
				refused++
				continue
			}
			taken++
			require.Negative(t, rowrule.FirstNonFinite(row), "%+v: %v gave %v", config, push, row)
			if config.Mode != ps.Geo {
				require.Greater(t, min(row[rowrule.Weight], row[rowrule.Embedding]), float32(-1), "%+v: %v", config, push)
			}
		}
	}
	require.Greater(t, min(taken, refused), 1000)
}

func TestNoPushRuinsADenseTable(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	taken, refused := 0, 0
	for range 400 {
		config := ps.DenseConfig{
			Size: 1, Optimizer: []ps.Optimizer{ps.SGD, ps.Adam, ps.AdamD2Sum, ps.Sum, ps.Summary}[random.IntN(5)],
			Mode: []ps.Mode{ps.Async, ps.Sync}[random.IntN(2)], LearningRate: max(anySize(random), 1e-44) * float32(random.IntN(2)),
			AdaDecay: ps.Zero * float32(random.IntN(2)), AdaEpsilon: max(anySize(random), 1e-44) * float32(random.IntN(2)),
		}
		table := newDense(t, config)
		for range 30 {
			before := table.State()
			err := table.Push(0, []float32{anySize(random) * float32(min(random.IntN(9), 1))})
			_ = table.SetRateScale(anySize(random)) // taken or refused, no weight may overflow
			table.Step()
			if err != nil {
				require.Equal(t, before, table.State())
				refused++
				continue
			}
			taken++
			require.Negative(t, rowrule.FirstNonFinite(table.State()), "%+v gave %v", config, table.State())
		}
	}
	require.Greater(t, min(taken, refused), 1000)
}

func TestRefusedPushesNameTheCause(t *testing.T) {
	table := newSparse(t, ps.SparseConfig{Dim: 1})
	require.ErrorContains(t, table.Push(0, []uint64{7}, []float32{0, 1e-30, 0, 0, 1}), "key 7 has a gradient, divided by its show, of size 1e+30")
	table = newSparse(t, ps.SparseConfig{Dim: 1, Weight: ps.Rule{InitialG2Sum: f32(0)}})
	require.ErrorContains(t, table.Push(0, []uint64{7}, []float32{0, 1, 0, 1, 1}), "initial_g2sum of 0")
	require.ErrorContains(t, newDense(t, ps.DenseConfig{Size: 2}).Push(0, []float32{1, -3e38}), "value 1 is -3e+38")
	require.ErrorContains(t, newDense(t, ps.DenseConfig{Size: 2, Optimizer: ps.AdamD2Sum}).SetRateScale(0), "cannot freeze")
}

func TestZeroMeansZero(t *testing.T) {
	for _, optimizer := range []ps.Optimizer{ps.SGD, ps.Adam, ps.AdamD2Sum} {
		table := newDense(t, ps.DenseConfig{Size: 1, Optimizer: optimizer, LearningRate: ps.Zero})
		require.NoError(t, table.Push(0, []float32{1e9}))
		require.Equal(t, []float32{0}, weights(t, table), optimizer)
	}
	forgetful := newDense(t, ps.DenseConfig{Size: 1, Optimizer: ps.AdamD2Sum, MomentDecay: ps.Zero, AdaDecay: ps.Zero})
	require.NoError(t, forgetful.Push(0, []float32{1e9}))
	require.NoError(t, forgetful.Push(0, []float32{0}))
	require.Equal(t, []float32{1, 0, 0}, forgetful.State()[1:])

	for _, kind := range []ps.RuleKind{ps.NaiveRule, ps.AdaGradRule, ps.StdAdaGradRule, ps.AdamRule} {
		frozen := ps.Rule{Kind: kind, LearningRate: ps.Zero, InitialRange: f32(0)}
		table := newSparse(t, ps.SparseConfig{Dim: 1, Weight: frozen, Embedding: frozen, DecayRate: ps.Zero})
		require.NoError(t, table.Push(0, []uint64{1, 1}, repeat(2, 0, 9, 9, 1e9, 1e9)))
		require.Equal(t, []float32{18, 18, 0, 0}, pull(t, table, 1), kind)
		table.Shrink()
		require.Equal(t, []float32{0, 0, 0, 0}, pull(t, table, 1), kind)
	}
}
