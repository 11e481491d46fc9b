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
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

const benchBytes = 1 << 30

// A bench moves the same memory through a Saver and through the bare client.
type bench struct {
	*testing.B
	f      *FS
	memory []byte
	model  checkpoint.Part
	saver  *checkpoint.Saver
	// extra is the most that the heap grew in a save, garbage included.
	extra uint64
}

func newBench(b *testing.B, dial dialFunc) *bench {
	f := open(b, fresh(b), Options{ConfDir: confDir(b, "dfs.blocksize", "128m"), dial: dial})
	memory, scope := noise(benchBytes), new(tensor.Scope)
	for layer := range slices.Chunk(memory, 16<<20) {
		require.NoError(b, scope.Add(fmt.Sprintf("layer%x", layer[:4]), tensor.Of(layer, int64(len(layer)))))
	}
	saver, err := checkpoint.Open(b.Context(), fs.Retry(f, fs.RetryOptions{}), checkpoint.Options{Keep: checkpoint.Policy{Last: 1}})
	require.NoError(b, err)
	b.Cleanup(func() { require.NoError(b, saver.Close()) })
	return &bench{B: b, f: f, memory: memory, model: checkpoint.Part{Name: "model", State: scope}, saver: saver}
}

func (b *bench) timed(work func() error) time.Duration {
	runtime.GC()
	start := time.Now()
	require.NoError(b, work())
	return time.Since(start)
}

func (b *bench) save() time.Duration {
	return b.timed(func() error {
		defer b.watchHeap()()
		_, err := b.saver.SaveCheckpoint(b.Context(), trainstatus.Status{}, b.model)
		return err
	})
}

func (b *bench) load(inPlace bool) time.Duration {
	b.model.State.(*tensor.Scope).InPlace = inPlace
	return b.timed(func() error {
		_, err := b.saver.LoadCheckpoint(b.Context(), b.model)
		return err
	})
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

// bare times streams clients, connected beforehand, that each move a file.
func (b *bench) bare(size, streams int, move func(client *gohdfs.Client, name string, data []byte) error) time.Duration {
	options := b.f.settings.client
	options.NamenodeDialFunc, options.DatanodeDialFunc = b.f.settings.dial, b.f.settings.dial
	clients := make([]*gohdfs.Client, streams)
	for i := range clients {
		var err error
		clients[i], err = gohdfs.NewClient(options)
		require.NoError(b, err)
		defer clients[i].Close()
	}
	return b.timed(func() error {
		var movers errgroup.Group
		for i, client := range clients {
			name, data := path.Join(b.f.root.Path, fmt.Sprint("bare", streams, "/", i)), b.memory[i*size/streams:(i+1)*size/streams]
			movers.Go(func() error { return move(client, name, data) })
		}
		return movers.Wait()
	})
}

func (b *bench) bareWrite(size, streams int, synced bool) time.Duration {
	dir := fmt.Sprint("bare", streams)
	require.NoError(b, errors.Join(b.f.Remove(b.Context(), dir), b.f.Mkdir(b.Context(), dir)))
	return b.bare(size, streams, func(client *gohdfs.Client, name string, data []byte) error {
		return writeFile(client, name, data, b.f.settings.blockSize, synced)
	})
}

// bareRead reads what bareWrite stored with as many streams.
func (b *bench) bareRead(size, streams int) time.Duration {
	return b.bare(size, streams, func(client *gohdfs.Client, name string, data []byte) error {
		file, err := client.Open(name)
		if err != nil {
			return err
		}
		_, err = io.ReadFull(file, data)
		return errors.Join(err, file.Close())
	})
}

func writeFile(client *gohdfs.Client, name string, data []byte, blockSize int64, synced bool) error {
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

// byStreams returns the times that work takes with 2, 4 and 8 streams.
func byStreams(work func(streams int) time.Duration) []time.Duration {
	return []time.Duration{work(2), work(4), work(8)}
}

// BenchmarkSave compares with the bare client's best number of streams, both as it
// writes by default and with every block synced.
//
// A save makes almost no garbage, unless transfers are signed, or use a cipher other than AES.
func BenchmarkSave(b *testing.B) {
	bench := newBench(b, nil)
	var unsynced, synced testenv.Race
	for b.Loop() {
		lazy := byStreams(func(streams int) time.Duration { return bench.bareWrite(benchBytes, streams, false) })
		durable := byStreams(func(streams int) time.Duration { return bench.bareWrite(benchBytes, streams, true) })
		took := bench.save()
		unsynced.Add(took, lazy...)
		synced.Add(took, durable...)
	}
	b.ReportMetric(unsynced.Ratio(), "save/bare")
	b.ReportMetric(synced.Ratio(), "save/bare-synced")
	b.ReportMetric(synced.Rate(benchBytes), "MB/s")
	b.ReportMetric(float64(bench.extra>>20), "extra-MiB")
}

// BenchmarkLoad compares with the bare client's best number of streams. A staged load is timed twice
// in a row, since a virtual machine may be slow to get back memory that has been free for some seconds.
func BenchmarkLoad(b *testing.B) {
	bench := newBench(b, nil)
	byStreams(func(streams int) time.Duration { return bench.bareWrite(benchBytes, streams, true) })
	bench.save()
	var load, staged, stagedAgain testenv.Race
	for b.Loop() {
		bare := byStreams(func(streams int) time.Duration { return bench.bareRead(benchBytes, streams) })
		load.Add(bench.load(true), bare...)
		staged.Add(bench.load(false), bare...)
		stagedAgain.Add(bench.load(false), bare...)
	}
	b.ReportMetric(staged.Ratio(), "staged-load/bare")
	b.ReportMetric(stagedAgain.Ratio(), "staged-again/bare")
	b.ReportMetric(load.Ratio(), "load/bare")
	b.ReportMetric(load.Rate(benchBytes), "MB/s")
}

// BenchmarkLatency compares with one stream of the bare client, 20 ms from every server.
// The proxies delay bytes but impose no TCP window, so one stream reads as fast as
// the processors allow; only its writes are bound by the round trip.
func BenchmarkLatency(b *testing.B) {
	const blocks = 8 // the bare client moves one; all would take over a minute
	bench := newBench(b, newNetwork(b, faultproxy.Link{RoundTrip: 20 * time.Millisecond}).dial)
	var save, load testenv.Race
	for b.Loop() {
		save.Add(bench.save(), blocks*bench.bareWrite(benchBytes/blocks, 1, false))
		load.Add(bench.load(true), blocks*bench.bareRead(benchBytes/blocks, 1))
	}
	b.ReportMetric(save.Ratio(), "save/one-stream")
	b.ReportMetric(load.Ratio(), "load/one-stream")
}
