package ps_test

import (
	"flag"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/disk"
)

var tierBudget = flag.Int64("tier-mib", 512, "the budget of BenchmarkDisk, whose table is ten times as large")

const tierBatch = 4096

func timeOf(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}

// peakMiB returns the most memory that was resident during work.
func peakMiB(b *testing.B, work func()) float64 {
	require.NoError(b, os.WriteFile("/proc/self/clear_refs", []byte("5"), 0))
	work()
	self, err := procfs.Self()
	require.NoError(b, err)
	status, err := self.NewStatus()
	require.NoError(b, err)
	return float64(status.VmHWM) / (1 << 20)
}

// pullAndPush trains on batches of the keys that next gives, and times only the table.
func pullAndPush(b *testing.B, table *ps.SparseTable, batches int, next func() uint64) (took time.Duration) {
	values, gradients := make([]float32, tierBatch*table.Layout().PullWidth), repeat(tierBatch*table.Layout().PushWidth, 1)
	for range batches {
		keys := series(tierBatch, func(int) uint64 { return benchKey(int(next())) })
		took += timeOf(func() {
			require.NoError(b, table.Pull(keys, values))
			require.NoError(b, table.Push(0, keys, gradients))
		})
	}
	return took
}

func fill(b *testing.B, table *ps.SparseTable, rows int) {
	const batch = 1 << 15
	values := repeat(batch*table.Layout().PullWidth, 1)
	for first := 0; first < rows; first += batch {
		require.NoError(b, table.Set(series(batch, func(i int) uint64 { return benchKey(min(first+i, rows-1)) }), values))
	}
}

// BenchmarkDisk compares a table ten times its budget with one in memory. That one is made
// only after the resident memory has been measured.
//
// A save merges the sorted runs on disk, at 0.8 s of a core for each GiB: a third in the
// kernel, a quarter in copies, and the rest in the merge and the checksums.
func BenchmarkDisk(b *testing.B) {
	for b.Loop() {
		config, budget, dir := ps.SparseConfig{Dim: 16}, *tierBudget<<20, b.TempDir()
		rows := int(10 * budget / int64(8+4*config.Layout().RowWidth))
		tiered := newSparse(b, ps.SparseConfig{Dim: 16, Memory: budget, Disk: disk.Folder(dir)})
		zipfKeys := func() func() uint64 { return rand.NewZipf(rand.New(rand.NewPCG(1, 2)), 1.1, 1, uint64(rows/20)).Uint64 }
		tailKeys := func() func() uint64 { return rand.NewZipf(rand.New(rand.NewPCG(1, 2)), 1.1, 1, uint64(rows-1)).Uint64 }
		hot, tail, saves, best := zipfKeys(), tailKeys(), newBenchRoot(b, tiered), fastest{}

		debug.FreeOSMemory()
		b.ReportMetric(1.25*float64(*tierBudget)+128, "limit-MiB")
		b.ReportMetric(peakMiB(b, func() {
			best.time("fill", func() { fill(b, tiered, rows) })
			pullAndPush(b, tiered, 200, tail)
		}), "train-MiB")
		b.ReportMetric(peakMiB(b, func() { saves.save(best, "disk save", false) }), "save-MiB")
		b.ReportMetric(peakMiB(b, func() { saves.load(best, "disk load") }), "load-MiB")
		saves.remove()
		reportColdReads(b, tiered, dir, rows)

		inMemory := newSparse(b, config)
		fill(b, inMemory, rows)
		require.NoError(b, tiered.Prefetch(series(rows/20, benchKey)))
		compare := func(unit string, ours, theirs func() uint64) {
			var race testenv.Race
			for range 15 {
				race.Add(pullAndPush(b, tiered, 40, ours), pullAndPush(b, inMemory, 40, theirs))
			}
			b.ReportMetric(race.Ratio(), unit)
		}
		compare("hot-x-memory", hot, zipfKeys())
		compare("long-tail-x-memory", tail, tailKeys())
		saves = newBenchRoot(b, inMemory)
		saves.save(best, "memory save", false)
		saves.remove()
		tiered.Close()
		inMemory.Close()
		b.ReportMetric(best["memory save"]/best["disk save"], "save-x-memory")
		for _, name := range []string{"fill", "disk save", "disk load"} {
			b.Logf("%s: %.1f s", name, best[name])
		}
	}
}

// reportColdReads pulls uniform keys, and reads random pages of the same files on as many threads.
func reportColdReads(b *testing.B, table *ps.SparseTable, dir string, rows int) {
	const batches, threads = 4, 16
	names, err := filepath.Glob(filepath.Join(dir, "*", "rows"))
	require.NoError(b, err)
	var files []*os.File
	for _, name := range names {
		file, err := os.Open(name)
		require.NoError(b, err)
		defer file.Close()
		files = append(files, file)
	}
	dropPages := func() {
		for _, file := range files {
			require.NoError(b, file.Sync())
			require.NoError(b, unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
		}
	}
	dropPages()
	ours := pullAndPush(b, table, batches, func() uint64 { return rand.Uint64N(uint64(rows)) })
	dropPages()
	sizes := series(len(files), func(i int) int64 {
		info, err := files[i].Stat()
		require.NoError(b, err)
		require.NoError(b, unix.Fadvise(int(files[i].Fd()), 0, 0, unix.FADV_RANDOM))
		return info.Size()
	})
	raw := timeOf(func() {
		var all sync.WaitGroup
		for range threads {
			all.Go(func() {
				for range batches * tierBatch / threads {
					i := rand.IntN(len(files))
					for rand.Int64N(slices.Max(sizes)) >= sizes[i] {
						i = rand.IntN(len(files))
					}
					_, err := files[i].ReadAt(make([]byte, 1), rand.Int64N(sizes[i]))
					assert.NoError(b, err)
				}
			})
		}
		all.Wait()
	})
	b.ReportMetric(batches*tierBatch/ours.Seconds(), "cold-keys/s")
	b.ReportMetric(batches*tierBatch/raw.Seconds(), "raw-reads/s")
}

// BenchmarkRestart loads a full checkpoint of 20 million rows and two deltas of 1% into a new table.
func BenchmarkRestart(b *testing.B) {
	const rows = 20_000_000
	config, best := ps.SparseConfig{Dim: 8}, fastest{}
	table := newSparse(b, config)
	fill(b, table, rows)
	for b.Loop() {
		r := newBenchRoot(b, table)
		r.save(best, "save", false)
		for round := range 2 {
			servers{table}.train(b, round, series(rows/100, func(i int) uint64 { return benchKey(101*i + round) })...)
			r.save(best, "delta", false)
		}
		restarted := newSparse(b, config)
		best.time("restart", func() {
			_, err := checkpoint.Store{FS: r.fs}.Load(ctx, checkpoint.Newest, partsOf(restarted)...)
			require.NoError(b, err)
		})
		require.Equal(b, table.Stats().Rows, restarted.Stats().Rows)
		restarted.Close()
		r.remove()
	}
	b.ReportMetric(best["restart"], "restart-s")
	b.ReportMetric(best["restart"]/best["save"], "restart/save")
}
