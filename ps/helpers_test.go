package ps_test

import (
	"errors"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/ps"
)

var (
	nan = float32(math.NaN())
	inf = float32(math.Inf(1))
)

func f32(x float32) *float32 { return &x }

// series returns fn(0) to fn(n-1).
func series[T any](n int, fn func(i int) T) []T {
	values := make([]T, n)
	for i := range values {
		values[i] = fn(i)
	}
	return values
}

func firstKeys(n int) []uint64 { return series(n, func(i int) uint64 { return uint64(i) }) }

func repeat(n int, values ...float32) []float32 { return slices.Repeat(values, n) }

// requireNear allows four units in the last place, as PaddlePaddle's tests do.
func requireNear(t *testing.T, want, got []float32) {
	t.Helper()
	require.Len(t, got, len(want))
	for i := range want {
		size := float32(math.Abs(float64(want[i])))
		require.InDelta(t, want[i], got[i], 4*float64(math.Nextafter32(size, inf)-size), "value %d of %v", i, got)
	}
}

func newSparse(t require.TestingT, config ps.SparseConfig) *ps.SparseTable {
	return newServers(t, config, 1)[0]
}

func newDense(t require.TestingT, config ps.DenseConfig) *ps.DenseTable {
	table, err := ps.NewDenseTable(config, ps.Place{})
	require.NoError(t, err)
	return table
}

// servers is a sparse table in all its shares.
type servers []*ps.SparseTable

func newServers(t require.TestingT, config ps.SparseConfig, n int) servers {
	return series(n, func(i int) *ps.SparseTable {
		table, err := ps.NewSparseTable(config, ps.Place{Server: i, Servers: n})
		require.NoError(t, err)
		return table
	})
}

// train pushes gradients that depend on the key and on the round.
func (s servers) train(t require.TestingT, round int, keys ...uint64) {
	for i, table := range s {
		own := slices.DeleteFunc(slices.Clone(keys), func(key uint64) bool { return ps.ServerOf(key, len(s)) != i })
		require.NoError(t, table.Push(0, own, gradientsFor(table.Layout(), round, own)))
	}
}

func gradientsFor(layout ps.Layout, round int, keys []uint64) []float32 {
	gradients := make([]float32, 0, len(keys)*layout.PushWidth)
	for _, key := range keys {
		push := series(layout.PushWidth, func(i int) float32 { return float32(int(key%1000)*(i+3)%17-8+round%5) / 16 })
		if layout.WeightState != 0 {
			push[ps.PushSlot], push[ps.PushShow], push[ps.PushClick] = float32(key%26), float32(1+key%3), float32(key%2)
		}
		gradients = append(gradients, push...)
	}
	return gradients
}

// A row is a key and the bits of its whole row.
type row struct {
	Key  uint64
	Bits []uint32
}

func newRow(key uint64, values []float32) row {
	return row{key, series(len(values), func(i int) uint32 { return math.Float32bits(values[i]) })}
}

func collect(rows *[]row) func(uint64, []float32) error {
	return func(key uint64, values []float32) error {
		*rows = append(*rows, newRow(key, values))
		return nil
	}
}

func scan(t require.TestingT, tables ...*ps.SparseTable) (rows []row) {
	for _, table := range tables {
		require.NoError(t, table.Scan(collect(&rows)))
	}
	return rows
}

// requireSameRows is require.Equal with a short message for long tables.
func requireSameRows(t require.TestingT, want, got []row) {
	for i := range min(len(want), len(got)) {
		if want[i].Key != got[i].Key || !slices.Equal(want[i].Bits, got[i].Bits) {
			require.Equal(t, want[i], got[i], "row %d", i)
		}
	}
	require.Equal(t, len(want), len(got), "rows")
}

func keysOf(rows []row) []uint64 {
	return series(len(rows), func(i int) uint64 { return rows[i].Key })
}

func fetch(t require.TestingT, table *ps.SparseTable, keys ...uint64) []float32 {
	rows := repeat(len(keys)*table.Layout().RowWidth, nan)
	require.NoError(t, table.Fetch(keys, rows))
	return rows
}

func pull(t require.TestingT, table *ps.SparseTable, keys ...uint64) []float32 {
	values := repeat(len(keys)*table.Layout().PullWidth, nan)
	require.NoError(t, table.Pull(keys, values))
	return values
}

func weights(t require.TestingT, table *ps.DenseTable) []float32 {
	values := make([]float32, table.Len())
	require.NoError(t, table.Pull(values))
	return values
}

// setRows overwrites whole rows, outside Geo mode.
func setRows(table *ps.SparseTable, keys []uint64, rows []float32) error {
	fetched := make([]float32, len(rows))
	return errors.Join(table.Fetch(keys, fetched), table.WriteBack(keys, fetched, rows))
}
