package hdfs

import (
	"errors"
	"fmt"
	"io"
	"path"
	"runtime"
	"runtime/metrics"
	"slices"
	"sync"
	"testing"
	"time"

	gohdfs "github.com/colinmarc/hdfs/v2"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

const benchBytes = 1 << 30

// A bench moves the same memory through a Saver and through the bare client.
// Both load in place, so neither pays for fresh pages.
type bench struct {
	*testing.B
	f      *FS
	memory []byte
	model  checkpoint.Part
	saver  *checkpoint.Saver
	// extra is the most that the heap grew in a save or load, garbage included.
	extra uint64
}

func newBench(b *testing.B, dial dialFunc) *bench {
	f := open(b, fresh(b), Options{ConfDir: confDir(b, "dfs.blocksize", "128m"), dial: dial})
	memory, scope := noise(benchBytes), &tensor.Scope{InPlace: true}
	for layer := range slices.Chunk(memory, 16<<20) {
		require.NoError(b, scope.Add(fmt.Sprintf("layer%x", layer[:4]), tensor.Of(layer, int64(len(layer)))))
	}
	saver, err := checkpoint.Open(b.Context(), fs.Retry(f, fs.RetryOptions{}), checkpoint.Options{Keep: checkpoint.Policy{Last: 1}})
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, saver.Close()) })
	return &bench{B: b, f: f, memory: memory, model: checkpoint.Part{Name: "model", State: scope}, saver: saver}
}

// rate returns the MB/s at which work moves size bytes.
func (b *bench) rate(size int, work func() error) float64 {
	runtime.GC()
	start := time.Now()
	require.NoError(b, work())
	return float64(size) / 1e6 / time.Since(start).Seconds()
}

func (b *bench) saveAndLoad() (save, load float64) {
	save = b.rate(benchBytes, func() error {
		defer b.watchHeap()()
		_, err := b.saver.SaveCheckpoint(b.Context(), trainstatus.Status{}, b.model)
		return err
	})
	load = b.rate(benchBytes, func() error {
		defer b.watchHeap()()
		_, err := b.saver.LoadCheckpoint(b.Context(), b.model)
		return err
	})
	b.ReportMetric(save, "save-MB/s")
	b.ReportMetric(load, "load-MB/s")
	b.ReportMetric(float64(b.extra>>20), "extra-MiB")
	return save, load
}

func (b *bench) watchHeap() (stop func()) {
	heap := func() uint64 {
		sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}
	before, done := heap(), make(chan struct{})
	var watching sync.WaitGroup
	watching.Go(func() {
		for tick := time.Tick(5 * time.Millisecond); ; {
			select {
			case <-tick:
				b.extra = max(b.extra, max(heap(), before)-before)
			case <-done:
				return
			}
		}
	})
	return func() { close(done); watching.Wait() }
}

// bare returns the rates at which streams clients, connected beforehand, write
// and read a file each.
func (b *bench) bare(size, streams int, synced bool) (write, read float64) {
	options := b.f.settings.client
	options.NamenodeDialFunc, options.DatanodeDialFunc = b.f.settings.dial, b.f.settings.dial
	clients := make([]*gohdfs.Client, streams)
	for i := range clients {
		var err error
		clients[i], err = gohdfs.NewClient(options)
		require.NoError(b, err)
		defer clients[i].Close()
	}
	require.NoError(b, b.f.Mkdir(b.Context(), "bare"))
	defer func() { require.NoError(b, b.f.Remove(b.Context(), "bare")) }()
	each := func(move func(client *gohdfs.Client, name string, data []byte) error) float64 {
		return b.rate(size, func() error {
			var movers errgroup.Group
			for i, client := range clients {
				name, data := path.Join(b.f.root.Path, "bare", fmt.Sprint(i)), b.memory[i*size/streams:(i+1)*size/streams]
				movers.Go(func() error { return move(client, name, data) })
			}
			return movers.Wait()
		})
	}
	write = each(func(client *gohdfs.Client, name string, data []byte) error {
		return bareWrite(client, name, data, b.f.settings.blockSize, synced)
	})
	read = each(func(client *gohdfs.Client, name string, data []byte) error {
		file, err := client.Open(name)
		if err != nil {
			return err
		}
		_, err = io.ReadFull(file, data)
		return errors.Join(err, file.Close())
	})
	return write, read
}

func bareWrite(client *gohdfs.Client, name string, data []byte, blockSize int64, synced bool) error {
	file, err := client.CreateFile(name, 1, blockSize, 0o644)
	if err != nil {
		return err
	}
	for block := range slices.Chunk(data, int(blockSize)) {
		for piece := range slices.Chunk(block, 256<<10) {
			if _, err := file.Write(piece); err != nil {
				return err
			}
		}
		if synced {
			if err := file.Sync(); err != nil {
				return err
			}
		}
	}
	for err = file.Close(); gohdfs.IsErrReplicating(err); err = file.Close() {
		time.Sleep(time.Millisecond)
	}
	return err
}

// BenchmarkSaveAndLoad compares with the bare client's best rate over 2, 4 and 8
// streams, both as it writes by default and with every block synced.
func BenchmarkSaveAndLoad(b *testing.B) {
	bench := newBench(b, nil)
	for b.Loop() {
		var unsynced, synced, read float64
		for _, streams := range []int{2, 4, 8} {
			w, r := bench.bare(benchBytes, streams, true)
			synced, read = max(synced, w), max(read, r)
			w, r = bench.bare(benchBytes, streams, false)
			unsynced, read = max(unsynced, w), max(read, r)
		}
		save, load := bench.saveAndLoad()
		b.ReportMetric(save/unsynced, "save/bare")
		b.ReportMetric(save/synced, "save/bare-synced")
		b.ReportMetric(load/read, "load/bare")
	}
}

// BenchmarkLatency compares with one stream of the bare client, 20 ms from every server.
// The proxies delay bytes but impose no TCP window, so one stream reads as fast as
// the processors allow; only its writes are bound by the round trip.
func BenchmarkLatency(b *testing.B) {
	bench := newBench(b, newNetwork(b, faultproxy.Link{RoundTrip: 20 * time.Millisecond}).dial)
	for b.Loop() {
		write, read := bench.bare(benchBytes/8, 1, false) // one block; all eight would take over a minute
		save, load := bench.saveAndLoad()
		b.ReportMetric(save/write, "save/one-stream")
		b.ReportMetric(load/read, "load/one-stream")
	}
}
