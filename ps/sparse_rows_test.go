package ps_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

// trainElsewhere returns rows as a cache would after some rounds of training.
func trainElsewhere(t *testing.T, config ps.SparseConfig, keys []uint64, rows []float32, rounds ...int) []float32 {
	cache := newServers(t, config, 1)
	require.NoError(t, setRows(cache[0], keys, rows))
	for _, round := range rounds {
		cache.train(t, round, keys...)
	}
	return fetch(t, cache[0], keys...)
}

func TestOneCacheGivesTheBitsOfPush(t *testing.T) {
	for _, kind := range ruleKinds {
		config, keys := withRule(kind), firstKeys(100)
		direct, cached := newServers(t, config, 1), newSparse(t, config)
		for pass := range 3 {
			fetched := fetch(t, cached, keys...)
			require.NoError(t, cached.WriteBack(keys, fetched, trainElsewhere(t, config, keys, fetched, pass, pass)))
			direct.train(t, pass, keys...)
			direct.train(t, pass, keys...)
		}
		requireSameRows(t, scan(t, direct...), scan(t, cached))
	}
}

func TestTwoCachesLoseNoUpdate(t *testing.T) {
	for _, kind := range ruleKinds {
		config, keys := withRule(kind), []uint64{5}
		table := newSparse(t, config)
		fetched := fetch(t, table, keys...)
		untouched := slices.Clone(fetched)
		a, b := trainElsewhere(t, config, keys, fetched, 0, 1), trainElsewhere(t, config, keys, fetched, 2, 3, 4)
		require.NoError(t, table.WriteBack(keys, fetched, a))
		require.NoError(t, table.WriteBack(keys, fetched, b))
		require.Equal(t, untouched, fetched)

		// Both caches created the embedding; its starting values count once.
		layout, start := table.Layout(), slices.Clone(fetched)
		created := trainElsewhere(t, config, keys, fetched, 0)
		copy(start[rowrule.Embedding:layout.WeightState], created[rowrule.Embedding:])
		want := series(len(a), func(i int) float32 { return a[i] + b[i] - start[i] })
		want[rowrule.Slot], want[rowrule.Dim] = 5, 4
		if kind == ps.AdamRule { // five steps for the weight and three for the embedding
			copy(want[layout.EmbeddingState-2:], []float32{0.531441, 0.994015})
			copy(want[layout.RowWidth-2:], []float32{0.6561, 0.996006})
		}
		require.InDeltaSlice(t, want, fetch(t, table, keys...), 1e-5, kind)
	}
}

func TestWriteBackAfterTheTableChanged(t *testing.T) {
	config, keys := withRule(ps.AdaGradRule), []uint64{5}
	table := newSparse(t, config)
	fetched := fetch(t, table, keys...)
	trained := trainElsewhere(t, config, keys, fetched, 0, 1)

	table.Age(2)
	require.NoError(t, table.WriteBack(keys, fetched, fetched))
	require.EqualValues(t, 2, fetch(t, table, keys...)[rowrule.UnseenDays], "an untrained row was not seen")
	require.NoError(t, table.WriteBack(keys, fetched, trained))
	require.InDeltaSlice(t, trained, fetch(t, table, keys...), 1e-6)

	table.Clear()
	require.NoError(t, table.WriteBack(keys, fetched, trained))
	require.Equal(t, trained, fetch(t, table, keys...))
}

func TestNarrowEmbeddingStaysNarrow(t *testing.T) {
	table := newServers(t, withRule(ps.AdaGradRule), 1)
	row := fetch(t, table[0], 5)
	row[rowrule.Dim] = 2
	require.NoError(t, setRows(table[0], []uint64{5}, row))
	table.train(t, 0, 5)
	embedding := pull(t, table[0], 5)[3:]
	require.NotContains(t, embedding[:2], float32(0))
	require.Equal(t, []float32{0, 0}, embedding[2:])
}

func TestOverflowedStateCanBeWrittenBack(t *testing.T) {
	table, keys := newSparse(t, ps.SparseConfig{Dim: 1}), []uint64{1}
	row := fetch(t, table, keys...)
	row[table.Layout().WeightState] = inf // as an earlier release could store it
	require.NoError(t, setRows(table, keys, row))
	table.Age(1)
	require.NoError(t, table.WriteBack(keys, row, row))
	require.Equal(t, inf, fetch(t, table, keys...)[table.Layout().WeightState])
}
