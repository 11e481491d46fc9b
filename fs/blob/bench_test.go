package blob_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

const (
	mib       = 1 << 20
	stateSize = 1024 * mib
	layerSize = 16 * mib
)

// A model is a Scope of bf16 layers, and the same memory as one slice.
type model struct {
	b     *testing.B
	scope *tensor.Scope
	bytes []byte
}

// newModel draws its weights from a normal distribution.
func newModel(b *testing.B, size int) model {
	whole := tensor.New(tensor.BF16, int64(size/2))
	values, random := tensor.Values[tensor.BFloat16](whole), rand.New(rand.NewPCG(1, 2))
	var normal [1 << 16]tensor.BFloat16
	for i := range normal {
		normal[i] = tensor.BFloat16(math.Float32bits(float32(random.NormFloat64()*0.02)) >> 16)
	}
	for four := range slices.Chunk(values, 4) {
		r := random.Uint64()
		four[0], four[1], four[2], four[3] = normal[uint16(r)], normal[uint16(r>>16)], normal[uint16(r>>32)], normal[r>>48]
	}
	m := model{b, new(tensor.Scope), whole.Bytes()}
	for i, layer := range slices.Collect(slices.Chunk(values, layerSize/2)) {
		require.NoError(b, m.scope.Add(fmt.Sprintf("layer%03d", i), tensor.Of(layer, int64(len(layer)))))
	}
	return m
}

func (m model) save(saver *checkpoint.Saver) (info checkpoint.Info, took time.Duration) {
	took = timed(m.b, func() (err error) {
		info, err = saver.SaveCheckpoint(m.b.Context(), trainstatus.Status{}, checkpoint.Part{Name: "model", State: m.scope})
		return err
	})
	return info, took
}

func (m model) load(saver *checkpoint.Saver, inPlace bool) time.Duration {
	m.scope.InPlace = inPlace
	return timed(m.b, func() error {
		_, err := saver.LoadCheckpoint(m.b.Context(), checkpoint.Part{Name: "model", State: m.scope})
		return err
	})
}

// A baseline moves memory with a bare client, and returns the time of each of several
// ways. The last way to put sends parts, and get reads what that stored.
type baseline interface {
	put(data []byte) []time.Duration
	get(into []byte) []time.Duration
}

// compareWithBare times saves, and loads in place, in turn with a bare client that reads
// straight into the same memory. A staged load also fills a copy. It is timed twice in a row, since
// a virtual machine may be slow to get back memory that has been free for some seconds.
func compareWithBare(b *testing.B, r root, size int, bare baseline) {
	const loadsPerSave = 3
	m := newModel(b, size)
	var save, saveInParts, load, staged, stagedAgain testenv.Race
	for b.Loop() {
		saver := openSaver(b, r.openRetrying(b), checkpoint.Options{})
		put := bare.put(m.bytes)
		_, took := m.save(saver)
		save.Add(took, put...)
		saveInParts.Add(took, put[len(put)-1])
		var get []time.Duration
		for range loadsPerSave {
			get = bare.get(m.bytes)
			load.Add(m.load(saver, true), get...)
		}
		staged.Add(m.load(saver, false), get...)
		stagedAgain.Add(m.load(saver, false), get...)
		require.NoError(b, r.open(b).Remove(b.Context(), "."))
	}
	b.ReportMetric(save.Ratio(), "save/bare")
	b.ReportMetric(saveInParts.Ratio(), "save/bare-in-parts")
	b.ReportMetric(load.Ratio(), "load/bare")
	b.ReportMetric(staged.Ratio(), "staged-load/bare")
	b.ReportMetric(stagedAgain.Ratio(), "staged-again/bare")
	b.ReportMetric(save.Rate(size), "save-MB/s")
	b.ReportMetric(load.Rate(size), "load-MB/s")
}

// BenchmarkS3Scope takes turns with the best of three parallel ways to use the bare client. In
// a profile, for each GiB, a bare read takes 145 ms (175 ms on GCS) and the checksums 35 ms. A
// staged load adds a second for fresh pages, and 65 ms for its copy. A save is bound by MinIO:
// of 4.5 s or more, checksums and the scan take 0.05 s, and the SDK's signatures 0.7 s.
func BenchmarkS3Scope(b *testing.B) {
	r := newRoot(b)
	compareWithBare(b, r, stateSize, r.bare(b))
}

// BenchmarkS3Latency adds 20 ms to every round trip, and compares with the bare
// client moving 8 MiB at a time on one connection. It also reports a single GET of
// everything, which latency does not slow: the proxy has no congestion window.
func BenchmarkS3Latency(b *testing.B) {
	r, _ := newRoot(b).viaTCP(b, faultproxy.Link{RoundTrip: 20 * time.Millisecond})
	m, bare := newModel(b, stateSize), r.bare(b)
	var save, load, oneGet testenv.Race
	for b.Loop() {
		saver := openSaver(b, r.openRetrying(b), checkpoint.Options{})
		put, get, whole := bare.putParts(m.bytes, 1), bare.getRanges(m.bytes, 8*mib, 1), bare.getRanges(m.bytes, stateSize, 1)
		require.NoError(b, r.open(b).Remove(b.Context(), "whole"))
		_, took := m.save(saver)
		save.Add(took, put)
		took = m.load(saver, true)
		load.Add(took, get)
		oneGet.Add(took, whole)
		require.NoError(b, r.open(b).Remove(b.Context(), "."))
	}
	b.ReportMetric(save.Ratio(), "save/stream")
	b.ReportMetric(load.Ratio(), "load/stream")
	b.ReportMetric(oneGet.Ratio(), "load/one-GET")
}

// BenchmarkMemory reports how far a save and a load in place raise resident memory.
func BenchmarkMemory(b *testing.B) {
	for name, s := range servers {
		for _, size := range []int{stateSize, 2 * stateSize} {
			b.Run(fmt.Sprint(name, "/", size/mib, "MiB"), func(b *testing.B) {
				m := newModel(b, size)
				saver := openSaver(b, s.newRoot(b).openRetrying(b), checkpoint.Options{Keep: checkpoint.Policy{Last: 1}})
				var save, load float64
				for b.Loop() {
					save = max(save, extraMiB(b, func() { m.save(saver) }))
					load = max(load, extraMiB(b, func() { m.load(saver, true) }))
				}
				b.ReportMetric(save, "save-MiB")
				b.ReportMetric(load, "load-MiB")
			})
		}
	}
}

// extraMiB returns how far work raises the peak of resident memory.
func extraMiB(b *testing.B, work func()) float64 {
	peak := func() float64 {
		status, err := os.ReadFile("/proc/self/status")
		require.NoError(b, err)
		_, rest, _ := strings.Cut(string(status), "VmHWM:")
		var kib float64
		_, err = fmt.Sscan(rest, &kib)
		require.NoError(b, err)
		return kib / 1024
	}
	debug.FreeOSMemory()
	debug.FreeOSMemory() // pooled buffers survive one collection
	if err := os.WriteFile("/proc/self/clear_refs", []byte("5"), 0); err != nil {
		b.Skip("cannot reset the peak of resident memory: ", err)
	}
	before := peak()
	work()
	return peak() - before
}

// BenchmarkS3Incremental changes 2% of 1 GiB, in ten separate stretches.
func BenchmarkS3Incremental(b *testing.B) {
	m := newModel(b, stateSize)
	var save testenv.Race
	var stored float64
	for b.Loop() {
		r := newRoot(b)
		saver := openSaver(b, r.openRetrying(b), checkpoint.Options{Incremental: true})
		_, full := m.save(saver)
		for stretch := range 10 {
			for i := range stateSize / 500 {
				m.bytes[stretch*(stateSize/10)+i] ^= 1
			}
		}
		info, took := m.save(saver)
		save.Add(took, full)

		// What the server holds, the manifest included.
		var size int64
		require.NoError(b, fs.Walk(b.Context(), r.open(b), path.Base(info.Path), func(_ string, entry fs.Entry) error {
			size += entry.Size
			return nil
		}))
		stored = max(stored, 100*float64(size)/stateSize)
	}
	b.ReportMetric(save.Ratio(), "incremental/full")
	b.ReportMetric(stored, "%stored")
}

// BenchmarkS3Compress saves 512 MiB of bf16 weights over a link of 100 MB/s.
func BenchmarkS3Compress(b *testing.B) {
	m := newModel(b, stateSize/2)
	var save testenv.Race
	for b.Loop() {
		r, _ := newRoot(b).viaTCP(b, faultproxy.Link{BytesPerSecond: 100e6})
		_, plain := m.save(openSaver(b, r.openRetrying(b), checkpoint.Options{}))
		info, took := m.save(openSaver(b, r.openRetrying(b), checkpoint.Options{Compress: true}))
		save.Add(took, plain)
		b.ReportMetric(100*float64(info.StoredBytes)/float64(info.Bytes), "%stored")
	}
	b.ReportMetric(save.Ratio(), "compressed/plain")
}
