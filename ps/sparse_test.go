package ps_test

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

var ruleKinds = []ps.RuleKind{ps.NaiveRule, ps.AdaGradRule, ps.StdAdaGradRule, ps.AdamRule}

func withRule(kind ps.RuleKind) ps.SparseConfig {
	rule := ps.Rule{Kind: kind, InitialRange: f32(0.1)}
	return ps.SparseConfig{Dim: 4, Seed: 9, Weight: rule, Embedding: rule, RandomWeight: true}
}

func TestPullOfUnknownKeysCreatesNothing(t *testing.T) {
	table := newSparse(t, ps.SparseConfig{})
	require.Equal(t, repeat(22, 0), pull(t, table, 0, math.MaxUint64))
	require.Zero(t, table.Stats().Rows)
}

func TestEveryKeyIsUsable(t *testing.T) {
	table, keys := newSparse(t, ps.SparseConfig{}), []uint64{0, 1, 1 << 32, 1 << 63, math.MaxUint64}
	servers{table}.train(t, 0, keys...)
	require.ElementsMatch(t, keys, keysOf(scan(t, table)))
}

func TestRowsDependOnNeitherServersNorArrivalOrder(t *testing.T) {
	keys := firstKeys(2000)
	backwards := slices.Clone(keys)
	slices.Reverse(backwards)
	one, five := newServers(t, withRule(ps.AdamRule), 1), newServers(t, withRule(ps.AdamRule), 5)
	for round := range 3 {
		one.train(t, round, keys...)
		five.train(t, round, backwards...)
	}
	rows := scan(t, one...)
	requireSameRows(t, rows, scan(t, five...))
	require.True(t, slices.IsSortedFunc(keysOf(rows), func(a, b uint64) int { return cmp.Compare(rowrule.Mix(a), rowrule.Mix(b)) }))
	for _, table := range five {
		require.InDelta(t, 400, table.Stats().Rows, 80)
	}

	reseeded := withRule(ps.AdamRule)
	reseeded.Seed++
	require.NotEqual(t, fetch(t, newSparse(t, withRule(ps.AdamRule)), 1), fetch(t, newSparse(t, reseeded), 1))
}

func TestRepeatedKeysAreTrainedInOrder(t *testing.T) {
	batched, single := newSparse(t, withRule(ps.AdaGradRule)), newSparse(t, withRule(ps.AdaGradRule))
	keys := series(20_000, func(i int) uint64 { return uint64(i % 3) })
	var gradients []float32
	for i := range keys {
		push := gradientsFor(single.Layout(), i, keys[i:i+1])
		require.NoError(t, single.Push(0, keys[i:i+1], push))
		gradients = append(gradients, push...)
	}
	require.NoError(t, batched.Push(0, keys, gradients))
	requireSameRows(t, scan(t, single), scan(t, batched))
}

func TestAdaGradDividesByShowAndSlowsDown(t *testing.T) {
	for _, c := range []struct {
		kind        ps.RuleKind
		noShowScale bool
		want        []float32
	}{
		{ps.AdaGradRule, false, []float32{-1 - float32(math.Sqrt(3.0/8)), -3 - 3*float32(math.Sqrt(3.0/8))}},
		{ps.StdAdaGradRule, false, []float32{-1 - float32(math.Sqrt(3.0/4)), -4.5}},
		{ps.StdAdaGradRule, true, []float32{-2 - 2*float32(math.Sqrt(3.0/7)), -6 - 6*float32(math.Sqrt(3.0/39))}},
	} {
		table := newSparse(t, ps.SparseConfig{Dim: 2, NoShowScale: c.noShowScale, Embedding: ps.Rule{Kind: c.kind, LearningRate: 1}})
		require.NoError(t, table.Set([]uint64{1}, repeat(5, 0)))
		require.NoError(t, table.Push(0, []uint64{1, 1}, repeat(2, 0, 2, 0, 0, 2, 6)))
		requireNear(t, c.want, pull(t, table, 1)[3:])
	}
}

func TestWeightsStayWithinBounds(t *testing.T) {
	for _, kind := range ruleKinds {
		rule := ps.Rule{Kind: kind, LearningRate: 100, MinBound: -1, MaxBound: 2}
		table := newSparse(t, ps.SparseConfig{Dim: 2, Weight: rule, Embedding: rule})
		require.NoError(t, table.Push(0, []uint64{1, 1}, repeat(2, 0, 1, 0, 5, -5, 5)))
		require.Equal(t, []float32{-1, 2, -1}, pull(t, table, 1)[2:], kind)
	}
}

func TestSparseSyncAppliesInTrainerOrder(t *testing.T) {
	config, keys := withRule(ps.AdamRule), firstKeys(10)
	want := newServers(t, config, 1)
	for trainer := range 3 {
		want.train(t, trainer, keys...)
	}
	config.Mode = ps.Sync
	table := newSparse(t, config)
	for _, trainer := range []int{2, 0, 1} {
		gradients := gradientsFor(table.Layout(), trainer, keys)
		require.NoError(t, table.Push(trainer, keys, gradients))
		clear(gradients)
	}
	require.Zero(t, table.Stats().Rows)
	table.Step()
	table.Step()
	requireSameRows(t, scan(t, want...), scan(t, table))

	servers{table}.train(t, 0, keys...)
	table.Clear()
	table.Step()
	require.Zero(t, table.Stats().Rows)
}

func TestSparseRefusesBadInputWithNoRowChanged(t *testing.T) {
	for _, mode := range []ps.Mode{ps.Async, ps.Sync} {
		both := newServers(t, ps.SparseConfig{Dim: 1, Mode: mode}, 2)
		both.train(t, 0, firstKeys(20)...)
		both[0].Step()
		both[1].Step()
		table, before := both[0], scan(t, both[0])
		keys, foreign := keysOf(before)[:2], []uint64{before[0].Key, scan(t, both[1])[0].Key}
		good, rows := []float32{0, 1, 0, 1, 1}, fetch(t, table, keys...)
		rowsWith := func(column int, value float32) []float32 {
			changed := slices.Clone(rows)
			changed[rowrule.Show]++
			changed[table.Layout().RowWidth+column] = value
			return changed
		}

		for message, gradients := range map[string][]float32{
			"got 5 floats for 2 keys, want 5 for each": good,
			"is NaN":           slices.Concat(good, []float32{0, 1, 0, 1, nan}),
			"is +Inf":          slices.Concat(good, []float32{0, inf, 0, 1, 1}),
			"must be positive": slices.Concat(good, []float32{0, 0, 0, 1, 1}),
		} {
			require.ErrorContains(t, table.Push(0, keys, gradients), message)
			require.ErrorContains(t, table.Config().RowFormat().CheckPush(keys, gradients), message)
		}
		for _, err := range []error{
			table.Push(0, foreign, repeat(2, good...)), table.Pull(foreign, repeat(8, 0)), table.Set(foreign, repeat(8, 0)),
			table.Fetch(foreign, slices.Clone(rows)), table.WriteBack(foreign, rows, rows),
		} {
			require.ErrorContains(t, err, "belongs to server 1 of 2")
		}
		require.Error(t, table.Pull(keys, repeat(7, 0)))
		require.Error(t, table.Fetch(keys, rows[1:]))
		require.Error(t, table.Set(keys, repeat(4, 0, nan)))
		require.Error(t, table.WriteBack(keys, rows[1:], rows))
		require.ErrorContains(t, table.WriteBack(keys, rows, rowsWith(rowrule.Weight, inf)), "weight of key")
		require.ErrorContains(t, table.WriteBack(keys, rows, rowsWith(table.Layout().EmbeddingState, nan)), "embedding_state_0 of key")
		for _, dim := range []float32{-1, 0.5, 2} {
			require.ErrorContains(t, table.WriteBack(keys, rows, rowsWith(rowrule.Dim, dim)), "want a whole number from 0 to 1")
		}
		table.Step()
		requireSameRows(t, before, scan(t, table))
	}
}

func TestSparseRefusesBadSettings(t *testing.T) {
	for message, config := range map[string]ps.SparseConfig{
		"dim is -1":                  {Dim: -1},
		"dim is 1000000":             {Dim: 1e6},
		`mode is "half"`:             {Mode: "half"},
		`embedding.kind is "ftrl"`:   {Embedding: ps.Rule{Kind: "ftrl"}},
		"weight.min_bound is 1":      {Weight: ps.Rule{MinBound: 1, MaxBound: 1}},
		"weight.max_bound is +Inf":   {Weight: ps.Rule{MaxBound: inf}},
		"weight.beta1 is 1":          {Weight: ps.Rule{Beta1: f32(1)}},
		"decay_rate is 2":            {DecayRate: 2},
		"embedding_threshold is NaN": {EmbeddingThreshold: nan},
	} {
		_, err := ps.NewSparseTable(config, ps.Place{})
		require.ErrorContains(t, err, message)
	}
}

func TestAgeing(t *testing.T) {
	table := newSparse(t, ps.SparseConfig{DeleteAfterUnseenDays: new(3)})
	unseen := func(key uint64) float32 { return fetch(t, table, key)[rowrule.UnseenDays] }
	servers{table}.train(t, 0, 1, 2)
	table.SetDay(20_000)
	require.Zero(t, unseen(1))
	for _, day := range []int{20_002, 20_002, 19_000, 20_003} {
		table.SetDay(day)
	}
	require.EqualValues(t, 3, unseen(1))
	require.Zero(t, table.Shrink())

	servers{table}.train(t, 0, 2)
	table.Age(1)
	require.EqualValues(t, 1, unseen(2))
	require.EqualValues(t, 1, table.Shrink())
	require.Equal(t, []uint64{2}, keysOf(scan(t, table)))
}

func TestShrinkDecaysBeforeItDeletes(t *testing.T) {
	table := newSparse(t, ps.SparseConfig{Dim: 1, DecayRate: 0.5, DeleteThreshold: 1})
	require.NoError(t, table.Push(0, []uint64{1, 2}, []float32{0, 2, 2, 0, 0, 0, 1, 1, 0, 0}))
	require.EqualValues(t, 1, table.Shrink())
	require.Equal(t, []float32{1, 1}, pull(t, table, 1)[:2])
}

func TestScanSeesOneMomentAndStopsOnError(t *testing.T) {
	table := newServers(t, ps.SparseConfig{DeleteThreshold: 100}, 1)
	table.train(t, 0, firstKeys(500)...)
	want := scan(t, table...)
	var got []row
	require.NoError(t, table[0].Scan(func(key uint64, values []float32) error {
		table.train(t, 1, uint64(len(got)), key+1000)
		switch len(got) {
		case 100:
			table[0].Shrink()
		case 300:
			table[0].Clear()
		}
		return collect(&got)(key, values)
	}))
	requireSameRows(t, want, got)

	stop := errors.New("stop")
	require.Equal(t, stop, table[0].Scan(func(uint64, []float32) error { return stop }))
}

func TestWidestRows(t *testing.T) {
	config := withRule(ps.AdamRule)
	config.Dim = 16_384
	table, loaded := newServers(t, config, 1), newSparse(t, config)
	table.train(t, 0, 1, 2, 1)
	restore(t, loaded, saved(t, table[0]))
	requireSameRows(t, scan(t, table...), scan(t, loaded))
}

func TestColumns(t *testing.T) {
	require.Equal(t,
		[]string{"slot", "unseen_days", "delta_score", "dim", "show", "click", "weight", "embedding_0", "embedding_1", "weight_state_0", "embedding_state_0"},
		ps.SparseConfig{Dim: 2}.RowFormat().Columns())
	require.Equal(t, []string{"value_0", "marks_0", "marks_1"}, ps.SparseConfig{Dim: 1, Mode: ps.Geo, Trainers: 25}.RowFormat().Columns())
}

func pullGeo(t *testing.T, table *ps.SparseTable, trainer int) map[uint64]float32 {
	keys, values, err := table.PullGeo(trainer)
	require.NoError(t, err)
	require.Len(t, values, len(keys))
	require.True(t, slices.IsSorted(keys))
	rows := map[uint64]float32{}
	for i, key := range keys {
		require.NotContains(t, rows, key)
		rows[key] = values[i]
	}
	return rows
}

func TestGeo(t *testing.T) {
	config := ps.SparseConfig{Dim: 1, Mode: ps.Geo, Trainers: 30}
	table := newSparse(t, config)
	require.NoError(t, table.Set([]uint64{1, 9}, []float32{10, 90}))
	require.Empty(t, pullGeo(t, table, 0))

	require.NoError(t, table.Push(0, []uint64{2, 1, 2}, []float32{1, 2, 3}))
	require.Equal(t, map[uint64]float32{1: 12, 2: 4}, pullGeo(t, table, 0))
	require.Empty(t, pullGeo(t, table, 0))
	require.NoError(t, table.Push(29, []uint64{2}, []float32{1}))
	table.Age(100)
	require.Zero(t, table.Shrink())
	_, _, err := table.PullGeo(30)
	require.ErrorContains(t, err, "no trainer 30")

	src, loaded := saved(t, table), newSparse(t, config)
	restore(t, loaded, src)
	for _, table := range []*ps.SparseTable{table, loaded} {
		require.Equal(t, map[uint64]float32{2: 5}, pullGeo(t, table, 0))
		require.Equal(t, map[uint64]float32{1: 12, 2: 5}, pullGeo(t, table, 29))
		require.Equal(t, []float32{90, 0}, pull(t, table, 9, 8))
	}

	config.Trainers = 2
	fewer := newSparse(t, config)
	restore(t, fewer, src)
	require.Equal(t, map[uint64]float32{1: 12, 2: 5, 9: 90}, pullGeo(t, fewer, 0))
}
