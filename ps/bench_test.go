package ps_test

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps"
)

const (
	benchWidth = 16
	benchBatch = 4096
)

var (
	// A pull of this table returns 16 floats, from a whole row of 22.
	pullsSixteen = ps.SparseConfig{Dim: 13}
	// A whole row of this table is 16 floats.
	rowsOfSixteen = ps.SparseConfig{Dim: 7}
)

func eachSize(b *testing.B, fn func(b *testing.B, rows int)) {
	b.Run("1M", func(b *testing.B) { fn(b, 1e6) })
	b.Run("10M", func(b *testing.B) { fn(b, 1e7) })
}

func benchKey(i int) uint64 { return uint64(i) * 0x9e3779b97f4a7c15 }

func randomKeys(n, rows int) []uint64 {
	random := rand.New(rand.NewPCG(1, 2))
	return series(n, func(int) uint64 { return benchKey(random.IntN(rows)) })
}

// filledTable grows a table through pushes, with no size hint.
func filledTable(b *testing.B, config ps.SparseConfig, rows int) *ps.SparseTable {
	table, keys := newSparse(b, config), make([]uint64, 0, benchBatch)
	b.Cleanup(table.Clear)
	gradients := gradientsFor(table.Layout(), 0, firstKeys(benchBatch))
	for i := range rows {
		if keys = append(keys, benchKey(i)); len(keys) == benchBatch || i == rows-1 {
			require.NoError(b, table.Push(0, keys, gradients[:len(keys)*table.Layout().PushWidth]))
			keys = keys[:0]
		}
	}
	return table
}

func filledMap(rows int) map[uint64][]float32 {
	m := make(map[uint64][]float32, rows)
	for i := range rows {
		m[benchKey(i)] = repeat(benchWidth, 1)
	}
	return m
}

func timed(fn func()) time.Duration {
	start := time.Now()
	fn()
	return time.Since(start)
}

// fastest keeps the shortest time of each name, which other load disturbs least.
type fastest map[string]float64

func (f fastest) time(name string, fn func()) {
	if seconds := timed(fn).Seconds(); f[name] == 0 || seconds < f[name] {
		f[name] = seconds
	}
}

// BenchmarkPull pulls uniform keys on one core, beside a Go map of slices.
func BenchmarkPull(b *testing.B) {
	eachSize(b, func(b *testing.B, rows int) {
		table, baseline := filledTable(b, pullsSixteen, rows), filledMap(rows)
		keys, values := randomKeys(512*benchBatch, rows), make([]float32, benchBatch*benchWidth)
		runtime.GC()
		best := fastest{}
		for b.Loop() {
			best.time("table", func() {
				for batch := range slices.Chunk(keys, benchBatch) {
					require.NoError(b, table.Pull(batch, values))
				}
			})
			best.time("map", func() {
				for batch := range slices.Chunk(keys, benchBatch) {
					for i, key := range batch {
						copy(values[i*benchWidth:], baseline[key])
					}
				}
			})
		}
		b.ReportMetric(float64(len(keys))/best["table"]/1e6, "Mkeys/s")
		b.ReportMetric(best["map"]/best["table"], "x-map")
	})
}

// BenchmarkPush trains uniform keys with AdaGrad on one core, also while a
// snapshot is open and each row must be copied first.
func BenchmarkPush(b *testing.B) {
	eachSize(b, func(b *testing.B, rows int) {
		table, keys := filledTable(b, rowsOfSixteen, rows), randomKeys(128*benchBatch, rows)
		gradients := gradientsFor(table.Layout(), 0, firstKeys(benchBatch))
		push := func() {
			for batch := range slices.Chunk(keys, benchBatch) {
				require.NoError(b, table.Push(0, batch, gradients))
			}
		}
		best := fastest{}
		for b.Loop() {
			best.time("idle", push)
			snapshot, err := table.Capture(ctx, checkpoint.CaptureRequest{Async: true})
			require.NoError(b, err)
			best.time("saving", push)
			snapshot.Release()
		}
		b.ReportMetric(float64(len(keys))/best["idle"]/1e6, "Mkeys/s")
		b.ReportMetric(float64(len(keys))/best["saving"]/1e6, "Mkeys/s-while-saving")
	})
}

// BenchmarkMemory reports the bytes held beyond the rows' floats, keys included,
// and a forced collection beside that of a Go map of slices.
func BenchmarkMemory(b *testing.B) {
	eachSize(b, func(b *testing.B, rows int) {
		table, best := filledTable(b, rowsOfSixteen, rows), fastest{}
		for b.Loop() {
			runtime.GC() // clears what earlier work left
			best.time("table", runtime.GC)
		}
		baseline := filledMap(rows)
		runtime.GC()
		best.time("map", runtime.GC)
		runtime.KeepAlive(baseline)
		b.ReportMetric(float64(table.Stats().Bytes)/float64(rows)-4*benchWidth, "overhead-B/row")
		b.ReportMetric(1e3*best["table"], "gc-ms")
		b.ReportMetric(1e3*best["map"], "map-gc-ms")
	})
}
