package cuda_test

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/internal/cachetest"
	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

var (
	benchRows  = flag.Int("rows", 50_000_000, "rows in the benchmarks' pass")
	benchBatch = flag.Int("batch", 1<<20, "keys in a benchmark batch")
	baseline   = flag.String("baseline", "", "a shell command that runs baseline.py")
)

// benchBatches are used in rotation, so that no batch finds its rows in the L2
// cache from the time before. baseline.py does the same.
const benchBatches = 8

// blankTable gives every key a row with an embedding, and stores nothing, so
// that a large pass starts quickly.
type blankTable struct {
	gpu.Table
	dim int
}

func (t blankTable) Config() ps.SparseConfig { return ps.SparseConfig{Dim: t.dim} }

func (t blankTable) Fetch(_ context.Context, keys []uint64, rows []float32) error {
	clear(rows)
	for at := rowrule.Dim; at < len(rows); at += len(rows) / len(keys) {
		rows[at] = float32(t.dim)
	}
	return nil
}

// drawRow picks a row evenly, or by Zipf's law with exponent 1.1 and the
// popular rows scattered.
func drawRow(random *rand.Rand, zipf bool) int {
	if !zipf {
		return random.IntN(*benchRows)
	}
	rank := math.Pow(1+random.Float64()*(math.Pow(float64(*benchRows), -0.1)-1), -10)
	return int(rank) * 2654435761 % *benchRows
}

// BenchmarkDevice measures calls on device pointers, with their waits.
func BenchmarkDevice(b *testing.B) {
	if !*hardware {
		b.Skip("needs -hardware: the stand-in's speed means nothing")
	}
	keys := make([]uint64, *benchRows)
	for i := range keys {
		keys[i] = rowrule.Mix(uint64(1 + i))
	}
	for _, dim := range []int{8, 32, 64} {
		b.Run(fmt.Sprint("dim=", dim), func(b *testing.B) { benchmarkWidth(b, keys, dim) })
	}
}

func benchmarkWidth(b *testing.B, keys []uint64, dim int) {
	pytorch := runBaseline(b, dim)
	job := cachetest.Attach(b, nil, blankTable{dim: dim}, gpu.Options{Backend: on(b, 0)})
	job.Begin(cachetest.One(keys))

	measure := func(name string, zipf bool, step func(pull, push gpu.DeviceBatch) error) {
		b.Run(name, func(b *testing.B) {
			pulls, pushes := uploadBatches(b, keys, dim, zipf)
			for i := range benchBatches {
				require.NoError(b, step(pulls[i], pushes[i]))
			}
			for i := 0; b.Loop(); i++ {
				require.NoError(b, step(pulls[i%benchBatches], pushes[i%benchBatches]))
			}
			rate := float64(b.N**benchBatch) / b.Elapsed().Seconds()
			b.ReportMetric(rate/1e9, "Gkeys/s")
			for variant, theirs := range pytorch[name] {
				b.ReportMetric(rate/theirs, "x-"+variant)
			}
		})
	}
	measure("pull", false, func(pull, _ gpu.DeviceBatch) error { return job.PullSparseDevice(pull) })
	measure("pull+push", true, func(pull, push gpu.DeviceBatch) error {
		return errors.Join(job.PullSparseDevice(pull), job.PushSparseGradDevice(push, 1))
	})
}

// uploadBatches returns pairs of batches with the same keys. All pulls share
// one output, and all pushes one input.
func uploadBatches(b *testing.B, keys []uint64, dim int, zipf bool) (pulls, pushes []gpu.DeviceBatch) {
	tr, random := newTrainer(b, 0), rand.New(rand.NewPCG(1, 1))
	gradient := slices.Repeat([]float32{0.01}, engine.Embedding+dim)
	gradient[engine.Show], gradient[engine.Click] = 1, 0
	values := [][]float32{slices.Repeat(gradient, *benchBatch)}
	for i := range benchBatches {
		drawn := make([]uint64, *benchBatch)
		for k := range drawn {
			drawn[k] = keys[drawRow(random, zipf)]
		}
		pulls, pushes = append(pulls, tr.upload([][]uint64{drawn}, values)), append(pushes, tr.upload([][]uint64{drawn}, values))
		pulls[i].Slots[0].Values, pushes[i].Slots[0].Values = pulls[0].Slots[0].Values, pushes[0].Slots[0].Values
		values = [][]float32{nil}
	}
	return pulls, pushes
}

// runBaseline returns PyTorch's keys per second by benchmark and variant.
func runBaseline(b *testing.B, dim int) (rates map[string]map[string]float64) {
	if *baseline == "" {
		return nil
	}
	cmd := exec.Command("sh", "-c", fmt.Sprintf("%s --rows %d --batch %d --dim %d", *baseline, *benchRows, *benchBatch, dim))
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	require.NoError(b, err)
	require.NoError(b, json.Unmarshal(out, &rates))
	return rates
}
