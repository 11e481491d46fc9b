package compat

import (
	"errors"
	"flag"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

var record = flag.Bool("record", false, "write missing golden stores")

// The stores in testdata/format1 were written by the first release, and are never
// rewritten. Each holds steps 1 to 3 of a model whose values follow from the step.
const goldenSteps = 3

type model interface {
	parts() []checkpoint.Part
	advance(step int64) error
	contents() string
}

var goldenStores = []struct {
	name    string
	options checkpoint.Options
	ranks   int
	model   func(t *testing.T, rank, worldSize int) model
}{
	{"plain", checkpoint.Options{}, 1, newDenseModel},
	{"compressed", checkpoint.Options{Compress: true}, 1, newDenseModel},
	{"incremental", checkpoint.Options{Incremental: true}, 1, newDenseModel},
	{"ranks", checkpoint.Options{}, 2, newDenseModel},
	{"tables", checkpoint.Options{Deltas: true}, 2, newTableModel},
}

func statusAt(step int64) trainstatus.Status {
	return trainstatus.Status{
		Step: step, Epoch: 2, Examples: 1<<62 + step, Position: 3, RNG: []byte{0, 255},
		Metrics: trainstatus.Metrics{"loss": 0.25, "nan": math.NaN(), "inf": math.Inf(-1)}, Labels: map[string]string{"note": "é"},
	}
}

type denseModel struct {
	weights, frozen tensor.Scope
	firstRow        int64
	settings        map[string]int64
}

func newDenseModel(t *testing.T, rank, worldSize int) model {
	rows := int64(4 / worldSize)
	m := &denseModel{firstRow: int64(rank) * rows}
	require.NoError(t, errors.Join(
		m.weights.AddShard("w", tensor.New(tensor.F32, rows, 512), tensor.Shard{Whole: []int64{4, 512}, Offset: []int64{m.firstRow, 0}}),
		m.frozen.Add("base", tensor.New(tensor.BF16, 4096))))
	return m
}

func (m *denseModel) parts() []checkpoint.Part {
	return []checkpoint.Part{{Name: "weights", State: &m.weights}, {Name: "frozen", State: &m.frozen}, {Name: "settings", State: checkpoint.JSON(&m.settings)}}
}

// scatter looks like a trained weight: few exponents, and a random mantissa.
func scatter(i int64) uint32 {
	x := uint64(i+1) * 0x9e3779b97f4a7c15
	x = (x ^ x>>31) * 0xbf58476d1ce4e5b9
	return 0x3c000000 | uint32(x>>32)&0x81ffffff
}

func (m *denseModel) advance(step int64) error {
	weights, frozen := tensor.Values[float32](m.weights.Get("w")), tensor.Values[tensor.BFloat16](m.frozen.Get("base"))
	for i := range weights {
		weights[i] = math.Float32frombits(scatter(step<<20 + m.firstRow*512 + int64(i)))
	}
	for i := range frozen {
		frozen[i] = tensor.BFloat16(scatter(int64(i)) >> 16)
	}
	m.settings = map[string]int64{"step": step}
	return nil
}

func (m *denseModel) contents() string {
	return fmt.Sprintf("%x %x %v", m.weights.Get("w").Bytes(), m.frozen.Get("base").Bytes(), m.settings)
}

type tableModel struct {
	place  ps.Place
	sparse *ps.SparseTable
	dense  *ps.DenseTable
}

func newTableModel(t *testing.T, rank, worldSize int) model {
	m := &tableModel{place: ps.Place{Server: rank, Servers: worldSize}}
	var sparseErr, denseErr error
	m.sparse, sparseErr = ps.NewSparseTable(ps.SparseConfig{Dim: 2}, m.place)
	m.dense, denseErr = ps.NewDenseTable(ps.DenseConfig{Size: 5, Optimizer: ps.Adam, LearningRate: 0.5}, m.place)
	require.NoError(t, errors.Join(sparseErr, denseErr))
	return m
}

func (m *tableModel) parts() []checkpoint.Part {
	return []checkpoint.Part{{Name: "users", State: m.sparse}, {Name: "layer", State: m.dense}}
}

// advance adds rows, changes some, and deletes one that an earlier step added.
func (m *tableModel) advance(step int64) (err error) {
	set := func(key uint64, unseenDays float32) {
		row := make([]float32, m.sparse.Layout().RowWidth)
		row[rowrule.UnseenDays], row[rowrule.Dim], row[rowrule.Show] = unseenDays, 2, float32(step)
		row[rowrule.Embedding], row[len(row)-1] = float32(key), 0.5
		if ps.ServerOf(key, m.place.Servers) == m.place.Server {
			fetched := make([]float32, len(row))
			err = errors.Join(err, m.sparse.Fetch([]uint64{key}, fetched), m.sparse.WriteBack([]uint64{key}, fetched, row))
		}
	}
	for key := range uint64(6) {
		set(uint64(step)*4+key, 0)
	}
	set(uint64(step-1)*4, 1000)
	m.sparse.Shrink()
	gradient := make([]float32, m.dense.Len())
	start, _ := ps.DenseRange(5, m.place)
	for i := range gradient {
		gradient[i] = float32(step) + float32(start+i)
	}
	return errors.Join(err, m.dense.Push(0, gradient))
}

func (m *tableModel) contents() string {
	text := fmt.Sprint(m.dense.State())
	_ = m.sparse.Scan(func(key uint64, row []float32) error { // fails only if this does
		text += fmt.Sprintln(key, row)
		return nil
	})
	return text
}

func TestGoldenStoresLoad(t *testing.T) {
	for _, golden := range goldenStores {
		t.Run(golden.name, func(t *testing.T) {
			root := filepath.Join("testdata", "format1", golden.name)
			if _, err := os.Stat(root); *record && err != nil {
				var ranks sync.WaitGroup
				for rank := range golden.ranks {
					options, m := golden.options, golden.model(t, rank, golden.ranks)
					options.Ranks = checkpoint.Ranks{Rank: rank, WorldSize: golden.ranks, Launch: "golden"}
					ranks.Go(func() { assert.NoError(t, writeGolden(t, root, options, m)) })
				}
				ranks.Wait()
			}

			store, want := checkpoint.Store{FS: fs.Local(root)}, golden.model(t, 0, 1)
			for step := int64(1); step <= goldenSteps; step++ {
				got := golden.model(t, 0, 1)
				info, err := store.Load(t.Context(), step, got.parts()...)
				require.NoError(t, errors.Join(err, want.advance(step)))
				require.True(t, info.Status.Equal(statusAt(step)))
				require.Equal(t, want.contents(), got.contents())
				require.Equal(t, step > 1 && (golden.options.Deltas || golden.options.Incremental), len(info.Ancestors) > 0)
				if golden.options.Compress {
					require.Less(t, info.StoredBytes, info.Bytes*9/10)
				}
			}

			// A new writer goes on from what the old one left, its bookkeeping included.
			copied := fs.Local(t.TempDir())
			require.NoError(t, fs.Upload(t.Context(), root, copied, "."))
			saver, err := checkpoint.Open(t.Context(), copied, checkpoint.Options{Keep: checkpoint.Policy{Last: 1}})
			require.NoError(t, err)
			_, err = saver.SaveCheckpoint(t.Context(), statusAt(goldenSteps+1))
			require.NoError(t, err)
			infos, err := checkpoint.Store{FS: copied}.List(t.Context())
			require.NoError(t, err)
			require.Len(t, infos, 2)
			require.True(t, infos[0].Pinned)
		})
	}
}

func writeGolden(t *testing.T, root string, options checkpoint.Options, m model) error {
	saver, err := checkpoint.Open(t.Context(), fs.Local(root), options)
	for step := int64(1); step <= goldenSteps && err == nil; step++ {
		if err = m.advance(step); err == nil {
			_, err = saver.SaveCheckpoint(t.Context(), statusAt(step), m.parts()...)
		}
	}
	return errors.Join(err, checkpoint.Store{FS: fs.Local(root)}.Pin(t.Context(), 1))
}
