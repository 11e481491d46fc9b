package ps_test

import (
	"context"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
)

func newDenseServers(t *testing.T, config ps.DenseConfig, n int) []*ps.DenseTable {
	return series(n, func(i int) *ps.DenseTable {
		table, err := ps.NewDenseTable(config, ps.Place{Server: i, Servers: n})
		require.NoError(t, err)
		return table
	})
}

func allWeights(t *testing.T, tables []*ps.DenseTable) (all []float32) {
	for _, table := range tables {
		all = append(all, weights(t, table)...)
	}
	return all
}

func TestInitializers(t *testing.T) {
	for _, c := range []struct {
		initializer          ps.Initializer
		mean, std, low, high float64
	}{
		{"", 0, 0, 0, 0},
		{ps.Constant(2.5), 2.5, 0, 2.5, 2.5},
		{ps.Uniform(1, -1, 3), 1, 4 / math.Sqrt(12), -1, 3},
		{ps.Gaussian(2, 5, 2), 5, 2, -8, 18},
		{ps.TruncatedGaussian(3, 5, 2), 5, 2 * 0.8796, 1, 9},
	} {
		t.Run(string(c.initializer), func(t *testing.T) {
			config := ps.DenseConfig{Size: 50_000, Initializer: c.initializer}
			values := weights(t, newDense(t, config))
			var mean, square float64
			for _, x := range values {
				mean += float64(x) / float64(len(values))
				square += float64(x*x) / float64(len(values))
			}
			require.InDelta(t, c.mean, mean, 0.03)
			require.InDelta(t, c.std*c.std, square-mean*mean, 0.08)
			require.GreaterOrEqual(t, float64(slices.Min(values)), c.low)
			require.LessOrEqual(t, float64(slices.Max(values)), c.high)
			require.Equal(t, values, allWeights(t, newDenseServers(t, config, 7)))
		})
	}
}

func TestInitializerText(t *testing.T) {
	start := func(in ps.Initializer) []float32 {
		return newDense(t, ps.DenseConfig{Size: 5, Initializer: in}).State()
	}
	want := start(ps.Uniform(7, -1, 1))
	require.Equal(t, want, start("uniform_random&7&-1.0&1.0"))
	require.Equal(t, want, start(" Uniform_Random & 7 & -1 & 1e0\r\n"))
	require.NotEqual(t, want, start(ps.Uniform(8, -1, 1)))

	for in, message := range map[ps.Initializer]string{
		"xavier&1":                 `initializer is "xavier", want one of`,
		"fill_constant":            "want fill_constant&VALUE",
		"uniform_random&-1&1":      "want uniform_random&SEED&LOW&HIGH",
		"uniform_random&0.5&0&1":   "the seed must be a whole number",
		"uniform_random&0&2&1":     "LOW is above HIGH",
		"gaussian_random&0&0&-1":   "STD is negative",
		"gaussian_random&0&0&1e38": "do not fit",
		"fill_constant&nan":        "not a finite number",
		"fill_constant&1e39":       "not a finite number",
		"fill_constant&1,5":        `"1,5" is not a finite number`,
	} {
		require.ErrorContains(t, ps.DenseConfig{Size: 1, Initializer: in}.Validate(), message)
	}
}

func TestDenseRange(t *testing.T) {
	ranges := series(4, func(i int) string { return fmt.Sprint(ps.DenseRange(8, ps.Place{Server: i, Servers: 4})) })
	require.Equal(t, []string{"0 3", "3 6", "6 8", "8 8"}, ranges)
}

func TestDenseOptimizers(t *testing.T) {
	gradients := []float64{0.5, -2, 3, 1e-7, 4}
	const rate, scale = 0.1, 0.5
	var m, v float64
	for optimizer, next := range map[ps.Optimizer]func(w, g, step float64) float64{
		ps.SGD:     func(w, g, _ float64) float64 { return w - scale*rate*g },
		ps.Sum:     func(w, g, _ float64) float64 { return w + g },
		ps.Summary: func(w, g, _ float64) float64 { return 0.999999*w + g },
		ps.Adam: func(w, g, step float64) float64 { // as in the Adam paper
			m, v = 0.9*m+0.1*g, 0.999*v+0.001*g*g
			return w - scale*rate*m/(1-math.Pow(0.9, step))/(math.Sqrt(v/(1-math.Pow(0.999, step)))+1e-8)
		},
	} {
		table := newDense(t, ps.DenseConfig{Size: 1, Initializer: ps.Constant(3), Optimizer: optimizer, LearningRate: rate})
		require.NoError(t, table.SetRateScale(scale))
		want := 3.0
		for i, g := range gradients {
			want = next(want, g, float64(i+1))
			require.NoError(t, table.Push(0, []float32{float32(g)}))
			require.InEpsilon(t, want, weights(t, table)[0], 7e-7, "%s, step %d", optimizer, i)
		}
	}
}

func TestDenseSyncAppliesTheMeanInTrainerOrder(t *testing.T) {
	gradients := []float32{1e8, -1e8, 3} // the 3 is lost unless it is added last
	for _, order := range [][]int{{0, 1, 2}, {2, 1, 0}, {1, 2, 0}} {
		table := newDense(t, ps.DenseConfig{Size: 1, Mode: ps.Sync, LearningRate: 1})
		for _, trainer := range order {
			require.NoError(t, table.Push(trainer, gradients[trainer:][:1]))
		}
		require.Equal(t, []float32{0}, weights(t, table))
		table.Step()
		require.Equal(t, []float32{-1}, weights(t, table))

		require.NoError(t, table.Push(0, []float32{1}))
		require.NoError(t, table.Push(0, []float32{3}))
		table.Step()
		require.Equal(t, []float32{-3}, weights(t, table))
	}
}

func TestDenseStepWithoutPushesDoesNothing(t *testing.T) {
	table := newDense(t, ps.DenseConfig{Size: 1, Mode: ps.Sync, Optimizer: ps.Adam})
	require.NoError(t, table.Push(0, []float32{1}))
	table.Step()
	before := table.State()
	table.Step()
	require.Equal(t, before, table.State())
}

func TestDenseWithSettledMomentsAndClear(t *testing.T) {
	table := newDense(t, ps.DenseConfig{Size: 1, Initializer: ps.Constant(7), Optimizer: ps.Adam, LearningRate: 1})
	imported := tableformat.Converted(func(context.Context) (*checkpoint.Snapshot, error) {
		return tableformat.DenseSnapshotOf(tableformat.Place{Servers: 1}, table.Config(), tableformat.Scalars{RateScale: 1}, []float32{1, 2, 4})
	})
	staged, err := table.Restore(ctx, saved(t, imported))
	require.NoError(t, err)
	staged.Apply()
	require.NoError(t, table.Push(0, []float32{2}))
	require.InDeltaSlice(t, []float32{0, 2, 4}, table.State(), 1e-6)
	table.Clear()
	require.Equal(t, []float32{7, 0, 0}, table.State())
}

func TestDenseRefusesBadInput(t *testing.T) {
	for _, mode := range []ps.Mode{ps.Async, ps.Sync} {
		table := newDense(t, ps.DenseConfig{Size: 2, Mode: mode})
		require.ErrorContains(t, table.Push(0, []float32{1}), "got 1 floats, want 2")
		require.ErrorContains(t, table.Push(0, []float32{1, nan}), "value 1 is NaN")
		require.ErrorContains(t, table.Set([]float32{1, -inf}), "value 1 is -Inf")
		require.Error(t, table.SetRateScale(nan))
		require.Error(t, table.Pull(make([]float32, 3)))
		table.Step()
		require.Equal(t, []float32{0, 0}, table.State())
	}
}

func TestDenseRefusesBadSettings(t *testing.T) {
	for message, config := range map[string]ps.DenseConfig{
		"size is 0":            {},
		`optimizer is "lion"`:  {Size: 1, Optimizer: "lion"},
		`mode is "geo"`:        {Size: 1, Mode: ps.Geo},
		"learning_rate is -1":  {Size: 1, LearningRate: -1},
		"learning_rate is NaN": {Size: 1, LearningRate: nan},
		"moment_decay is 1":    {Size: 1, MomentDecay: 1},
	} {
		_, err := ps.NewDenseTable(config, ps.Place{})
		require.ErrorContains(t, err, message)
	}
	_, err := ps.NewDenseTable(ps.DenseConfig{Size: 1}, ps.Place{Server: 2, Servers: 2})
	require.ErrorContains(t, err, "server 2 is not between 0 and 1")
}
