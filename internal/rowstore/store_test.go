package rowstore

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/rowrule"
)

// A model maps a key to the value that fills its row.
type model map[uint64]float32

func fill(s *Store, keys []uint64, value float32) {
	s.Upsert(keys, func(_ int, row []float32, _ bool) {
		for i := range row {
			row[i] = value
		}
	})
}

// applyTo replays a view on top of m.
func applyTo(t *testing.T, m model, v *View) model {
	for shard := range Shards {
		for _, key := range v.Deleted(shard) {
			delete(m, key)
		}
		var count int64
		require.NoError(t, v.Read(shard, nil, func(records []float32) error {
			for record := range slices.Chunk(Record(records), v.store.stride) {
				if row := record.Row(); slices.Min(row) != slices.Max(row) {
					t.Fatalf("torn row %v", row)
				}
				m[record.Key()] = record.Row()[0]
				count++
			}
			return nil
		}))
		require.Equal(t, v.Len(shard), count)
	}
	return m
}

// keysInShard returns keys that crowd one shard, so that it grows and wraps.
func keysInShard(n int) (keys []uint64) {
	for key := uint64(0); len(keys) < n; key++ {
		if _, shard := Locate(rowrule.Mix(key), 1); shard == 7 {
			keys = append(keys, key)
		}
	}
	return keys
}

func TestAgainstAMap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	universe := keysInShard(30_000)
	store, live, replayed := New(50, 1), model{}, model{}
	type open struct {
		view *View
		want model
	}
	var cut, frozen open
	for step := range 70 {
		keys := make([]uint64, random.IntN(6000))
		for i := range keys {
			keys[i] = universe[random.IntN(len(universe))]
		}
		value := float32(step)
		switch random.IntN(8) {
		case 0:
			store.Delete(keys)
			for _, key := range keys {
				delete(live, key)
			}
		case 1:
			drop := func(key uint64, _ float32) bool { return key%7 == uint64(step%7) }
			store.Sweep(func(key uint64, _ []float32) bool { return !drop(key, 0) })
			maps.DeleteFunc(live, drop)
		case 2:
			if cut.view != nil {
				require.True(t, maps.Equal(cut.want, applyTo(t, replayed, cut.view)), "step %d", step)
				cut.view.Close()
			}
			view, delta := store.Cut(true)
			require.Equal(t, cut.view != nil, delta)
			cut = open{view, maps.Clone(live)}
		case 3:
			if frozen.view != nil {
				require.True(t, maps.Equal(frozen.want, applyTo(t, model{}, frozen.view)), "step %d", step)
				frozen.view.Close()
			}
			frozen = open{store.Freeze(), maps.Clone(live)}
		default:
			fill(store, keys, value)
			for _, key := range keys {
				live[key] = value
			}
		}
		found := model{}
		store.Read(universe, func(i int, row []float32) {
			if row != nil {
				found[universe[i]] = row[0]
			}
		})
		require.True(t, maps.Equal(live, found), "step %d", step)
	}
	require.NotEmpty(t, store.arena.mappings, "the test never left the heap")
}

func TestKeysWithOneTag(t *testing.T) {
	var pair []uint64
	seen := map[uint64]uint64{}
	for key := uint64(0); pair == nil; key++ {
		shardAndTag := rowrule.Mix(key) & 0xfc000000_ffffffff
		if other, ok := seen[shardAndTag]; ok {
			pair = []uint64{other, key}
		}
		if shardAndTag>>58 == 0 {
			seen[shardAndTag] = key
		}
	}
	store := New(1, 1)
	read := func() [2][]float32 {
		var rows [2][]float32
		store.Read(pair, func(i int, row []float32) { rows[i] = slices.Clone(row) })
		return rows
	}
	fill(store, pair[:1], 1)
	require.Equal(t, [2][]float32{{1}, nil}, read())
	fill(store, pair[1:], 2)
	require.Equal(t, [2][]float32{{1}, {2}}, read())
	store.Delete(pair[:1])
	require.Equal(t, [2][]float32{nil, {2}}, read())

	store = New(1, 1)
	builder := store.Build(0)
	builder.Add(recordsOf(pair), 0)
	require.NoError(t, builder.Finish())
	require.Equal(t, [2][]float32{{0}, {1}}, read())
}

func TestNewRowsAreZeroInReusedMemory(t *testing.T) {
	store, keys := New(3, 1), keysInShard(5000)
	fill(store, keys, 1)
	store.Delete(keys[10:])
	_, before := store.Size()
	store.Upsert(keys[10:], func(_ int, row []float32, created bool) {
		require.True(t, created && slices.Equal(row, []float32{0, 0, 0}))
	})
	_, after := store.Size()
	require.Equal(t, before, after)
}

func TestUnsavedDeletionsDoNotPileUp(t *testing.T) {
	store, keys := New(1, 1), keysInShard(100)
	view, _ := store.Cut(false)
	view.Close()
	for range 100 {
		fill(store, keys, 1)
		store.Delete(keys)
	}
	require.Empty(t, store.shards[7].sinceCut.deleted)
	_, delta := store.Cut(true)
	require.False(t, delta)
}

func TestViewOutlivesRelease(t *testing.T) {
	store, keys := New(500, 1), keysInShard(3000)
	fill(store, keys, 1)
	view := store.Freeze()
	store.Release()
	require.NotEmpty(t, store.arena.mappings)
	require.Len(t, applyTo(t, model{}, view), len(keys))
	view.Close()
	require.Empty(t, store.arena.mappings)
}

func recordsOf(keys []uint64) []float32 {
	records := make([]float32, 3*len(keys))
	for i, key := range keys {
		record := Record(records[3*i:])
		*record.key(), record.Row()[0] = key, float32(i)
	}
	return records
}

func TestBuilder(t *testing.T) {
	keys := keysInShard(3000)
	for key := uint64(1 << 40); len(keys) < 3020; key++ { // these run over the end of the index
		if hash := rowrule.Mix(key); hash>>58 == 7 && uint32(hash) >= 0xffc00000 {
			keys = append(keys, key)
		}
	}
	store := New(1, 1)
	builder := store.Build(10)
	builder.Add(recordsOf(keys), 0)
	require.NoError(t, builder.Finish())
	for kept := len(keys); kept > 0; kept /= 2 {
		store.Delete(keys[:len(keys)-kept])
		store.Read(keys, func(i int, row []float32) {
			if i < len(keys)-kept {
				require.Nil(t, row)
			} else {
				require.Equal(t, []float32{float32(i)}, row)
			}
		})
	}

	for _, twice := range []uint64{keys[5], keys[len(keys)-1]} {
		builder := New(1, 1).Build(0)
		builder.Add(recordsOf(append(keys, twice)), 0)
		require.ErrorContains(t, builder.Finish(), "has two rows")
	}
}
