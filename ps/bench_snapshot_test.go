package ps_test

import (
	"fmt"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// A benchRoot saves one part to local disk.
type benchRoot struct {
	*root
	b     *testing.B
	parts []checkpoint.Part
	dir   string
}

func newBenchRoot(b *testing.B, state checkpoint.Snapshotter) *benchRoot {
	dir := b.TempDir()
	return &benchRoot{openRoot(b, fs.Local(dir), checkpoint.Options{Deltas: true}), b, partsOf(state), dir}
}

// save records the whole time as name and, if async, the time until training
// could go on as "stall". It returns the bytes stored, manifest included.
func (r *benchRoot) save(best fastest, name string, async bool) (bytes float64) {
	var info checkpoint.Info
	var err error
	best.time(name, func() {
		if !async {
			info, err = r.saver.SaveCheckpoint(ctx, trainstatus.Status{}, r.parts...)
			return
		}
		var pending *checkpoint.Pending
		best.time("stall", func() { pending, err = r.saver.SaveCheckpointAsync(ctx, trainstatus.Status{}, r.parts...) })
		require.NoError(r.b, err)
		info, err = pending.Wait(ctx)
	})
	require.NoError(r.b, err)
	require.NoError(r.b, fs.Walk(ctx, r.fs, fmt.Sprintf("ckpt-%08d", info.Number), func(_ string, entry fs.Entry) error {
		bytes += float64(entry.Size)
		return nil
	}))
	return bytes
}

func (r *benchRoot) load(best fastest, name string) {
	runtime.GC()
	best.time(name, func() {
		_, err := r.saver.LoadCheckpoint(ctx, r.parts...)
		require.NoError(r.b, err)
	})
}

func (r *benchRoot) remove() {
	require.NoError(r.b, r.saver.Close())
	require.NoError(r.b, os.RemoveAll(r.dir))
}

// BenchmarkSnapshot saves and loads a table durably, beside tensors of the same
// size, and then saves a delta of 1% of the rows.
//
// A small delta's time is mostly the syncs of a commit. A load has to rebuild the index.
func BenchmarkSnapshot(b *testing.B) {
	eachSize(b, func(b *testing.B, rows int) {
		table, scope := filledTable(b, rowsOfSixteen, rows), new(tensor.Scope)
		for i := range 2 + benchWidth { // a record is a key and a row
			values := tensor.New(tensor.F32, int64(rows))
			copy(tensor.Values[float32](values), series(rows, func(j int) float32 { return float32(i + j) }))
			require.NoError(b, scope.Add(fmt.Sprint(i), values))
		}
		changed := series(rows/100, func(i int) uint64 { return benchKey(100 * i) })

		best := fastest{}
		var fullBytes, deltaBytes float64
		for b.Loop() {
			tensors := newBenchRoot(b, scope)
			tensors.save(best, "tensor save", false)
			tensors.load(best, "tensor load")
			tensors.remove()

			r := newBenchRoot(b, table)
			fullBytes = r.save(best, "save", true)
			r.load(best, "load")
			r.save(best, "save", true) // full, as it follows a load
			servers{table}.train(b, 1, changed...)
			deltaBytes = r.save(best, "delta", false)
			r.remove()
		}
		b.ReportMetric(fullBytes/best["save"]/1e9, "save-GB/s")
		b.ReportMetric(best["tensor save"]/best["save"], "save-x-tensors")
		b.ReportMetric(fullBytes/best["load"]/1e9, "load-GB/s")
		b.ReportMetric(best["tensor load"]/best["load"], "load-x-tensors")
		b.ReportMetric(100*best["stall"]/best["save"], "stall-%")
		b.ReportMetric(100*deltaBytes/fullBytes, "delta-size-%")
		b.ReportMetric(100*best["delta"]/best["save"], "delta-time-%")
	})
}
