// Package cachetest holds the workloads and the tests that all back ends share.
package cachetest

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps"
)

// Dim is the embedding length of a Job's table.
const Dim = 8

// Options returns slots of several widths, and settings under which a short run
// creates embeddings and reaches the bounds.
func Options(backend gpu.Backend) gpu.Options {
	return gpu.Options{
		Backend: backend,
		Slots:   []gpu.Slot{{ID: 11, Dim: 3}, {ID: 12, Dim: Dim}, {ID: -4, Dim: 1}, {ID: 14, Dim: Dim}},
		Settings: map[string]float32{
			"nonclk_coeff": 0.3, "clk_coeff": 0.9, "mf_create_thresholds": 1.1, "mf_initial_range": 0.3,
			"learning_rate": 0.07, "initial_g2sum": 2.5, "min_bound": -0.3, "max_bound": 0.4,
			"mf_learning_rate": 0.11, "mf_initial_g2sum": 0.7, "mf_min_bound": -0.28, "mf_max_bound": 0.5,
		},
	}
}

// A Batch is keys and what to push for them.
type Batch struct {
	Keys      [][]uint64
	Gradients [][]float32
}

// Key spreads a rank over all 64 bits. Rank 3 is padding, rank 4 the largest key.
func Key(rank uint64) uint64 {
	if rank == 4 {
		return math.MaxUint64
	}
	return (rank - 3) * 0x9e3779b97f4a7c15
}

// Batches returns count batches with Zipf keys, about perSlot in each slot, and
// gradients of many magnitudes. Slots share keys, and some are empty.
func Batches(seed uint64, slots []gpu.Slot, count, perSlot int) []Batch {
	random := rand.New(rand.NewPCG(seed, 0))
	zipf := rand.NewZipf(random, 1.1, 1, uint64(20*perSlot))
	batches := make([]Batch, count)
	for i := range batches {
		for _, slot := range slots {
			keys := make([]uint64, max(0, random.IntN(2*perSlot)-perSlot/8))
			var gradients []float32
			for k := range keys {
				keys[k] = Key(zipf.Uint64())
				gradients = append(gradients, 1+random.Float32(), float32(random.IntN(4)/3))
				for range 1 + slot.Dim {
					gradients = append(gradients, float32(math.Ldexp(random.NormFloat64(), -random.IntN(random.IntN(45)+1))))
				}
			}
			batches[i].Keys, batches[i].Gradients = append(batches[i].Keys, keys), append(batches[i].Gradients, gradients)
		}
	}
	return batches
}

// KeysOf returns all the keys of the batches.
func KeysOf(batches ...Batch) (keys [][]uint64) {
	for _, b := range batches {
		keys = append(keys, b.Keys...)
	}
	return keys
}

// A Job is a cache with its table. Its helpers fail the test on any error.
type Job struct {
	*gpu.Cache
	Table *ps.SparseTable
	t     testing.TB
}

// NewTable returns an empty table of width Dim.
func NewTable(t testing.TB) *ps.SparseTable {
	table, err := ps.NewSparseTable(ps.SparseConfig{Dim: Dim, Seed: 7}, ps.Place{})
	require.NoError(t, err)
	return table
}

// NewJob returns a cache of a new table.
func NewJob(t testing.TB, options gpu.Options) *Job {
	table := NewTable(t)
	return Attach(t, table, gpu.Local(table), options)
}

// Attach returns a cache of table, which it reaches through access.
func Attach(t testing.TB, table *ps.SparseTable, access gpu.Table, options gpu.Options) *Job {
	cache, err := gpu.New(access, options)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, cache.Close()) })
	return &Job{cache, table, t}
}

// Begin queues and begins a pass over the batches.
func (j *Job) Begin(batches ...Batch) {
	j.t.Helper()
	require.NoError(j.t, j.QueuePass(j.t.Context(), KeysOf(batches...)...))
	require.NoError(j.t, j.BeginPass(j.t.Context()))
}

// Pull returns the values of a batch's keys.
func (j *Job) Pull(b Batch) [][]float32 {
	j.t.Helper()
	values := b.Blank()
	require.NoError(j.t, j.PullSparse(b.Keys, values))
	return values
}

// BatchSize is what Train pushes with.
const BatchSize = 3

// Train pulls and pushes each batch, and returns all that it pulled.
func (j *Job) Train(batches ...Batch) (pulled []float32) {
	j.t.Helper()
	for _, b := range batches {
		pulled = append(pulled, slices.Concat(j.Pull(b)...)...)
		require.NoError(j.t, j.PushSparseGrad(b.Keys, b.Gradients, BatchSize))
	}
	return pulled
}

// End ends the pass and returns the table's contents.
func (j *Job) End() []float32 {
	j.t.Helper()
	require.NoError(j.t, j.EndPass(j.t.Context()))
	return Contents(j.t, j.Table)
}

// Row returns the table's row of a key.
func (j *Job) Row(key uint64) []float32 {
	j.t.Helper()
	row := make([]float32, j.Table.Layout().RowWidth)
	require.NoError(j.t, j.Table.Fetch([]uint64{key}, row))
	return row
}

// Parts returns what a checkpoint of the job holds.
func (j *Job) Parts() []checkpoint.Part {
	return []checkpoint.Part{{Name: "cache", State: j.Cache}, {Name: "table", State: j.Table}}
}

// Blank returns room for the batch's values, filled so that any not written show.
func (b Batch) Blank() [][]float32 {
	values := make([][]float32, len(b.Keys))
	for i := range values {
		values[i] = slices.Repeat([]float32{-777}, len(b.Gradients[i]))
	}
	return values
}

// Contents returns every key, as two floats of the same bits, and its row.
func Contents(t testing.TB, table *ps.SparseTable) (contents []float32) {
	require.NoError(t, table.Scan(func(key uint64, row []float32) error {
		halves, _ := engine.Carve[float32](mem.Bytes([]uint64{key}), 2)
		contents = append(append(contents, halves...), row...)
		return nil
	}))
	return contents
}

// SameBits fails the test at the first value that differs.
func SameBits(t testing.TB, want, got []float32) {
	t.Helper()
	require.NotEmpty(t, want)
	require.Equal(t, len(want), len(got), "lengths")
	for i := range want {
		if math.Float32bits(want[i]) != math.Float32bits(got[i]) {
			t.Fatalf("value %d of %d: want %v (%#x), got %v (%#x)", i, len(want), want[i], math.Float32bits(want[i]), got[i], math.Float32bits(got[i]))
		}
	}
}
