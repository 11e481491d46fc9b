package gpu_test

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/internal/cachetest"
	"github.com/ckpt/ckpt/gpu/mesh"
	"github.com/ckpt/ckpt/ps"
)

// A meteredListener counts the bytes of its connections, in both directions.
type meteredListener struct {
	net.Listener
	bytes *atomic.Int64
}

type meteredConn struct {
	net.Conn
	bytes *atomic.Int64
}

func (l meteredListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return meteredConn{conn, l.bytes}, err
}

func (c meteredConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	c.bytes.Add(int64(n))
	return n, err
}

func (c meteredConn) Write(b []byte) (int, error) {
	c.bytes.Add(int64(len(b)))
	return c.Conn.Write(b)
}

// BenchmarkLockStep pulls and pushes the same Zipf batches of 4,096 examples in three ways, which take
// turns: in a group, in one cache, and on a server that has as many trainers as the group. All is in
// one process, over loopback. Bytes are those on the sockets, for each key of a batch.
func BenchmarkLockStep(b *testing.B) {
	for _, workers := range []int{2, 4} {
		b.Run(fmt.Sprint("workers=", workers), func(b *testing.B) { benchmarkLockStep(b, workers) })
	}
}

func benchmarkLockStep(b *testing.B, workers int) {
	const batchKeys, batchCount, width = 4096 * benchSlots, 16, 3 + cachetest.Dim
	ctx, batches := b.Context(), zipfPasses(1, batchCount, batchKeys)[0]
	pushes, gradients := benchGradients(batchKeys)
	values := make([]float32, len(gradients))

	var groupBytes, serverBytes atomic.Int64
	listeners, _ := cachetest.Listen(b, workers+1)
	for i := range workers {
		listeners[i] = meteredListener{listeners[i], &groupBytes}
	}
	tables := serveTable(b, meteredListener{listeners[workers], &serverBytes}, ps.SparseConfig{Dim: cachetest.Dim}, workers)
	var group []*cachetest.Job
	for _, m := range cachetest.Connect(b, listeners[:workers], mesh.Options{}) {
		group = append(group, cachetest.NewJob(b, gpu.Options{Exchange: m, Backend: gpu.Host{Threads: 1}}))
	}
	alone := cachetest.NewJob(b, gpu.Options{})
	all := append(slices.Clone(group), alone)
	cachetest.GroupOf(b, all).Do(func(_ int, job *cachetest.Job) error {
		return errors.Join(job.QueuePass(ctx, batches...), job.BeginPass(ctx))
	})

	type step func(worker int, keys []uint64, values []float32) error
	inCache := func(jobs ...*cachetest.Job) step {
		return func(worker int, keys []uint64, values []float32) error {
			batch := [][]uint64{keys}
			return errors.Join(jobs[worker].PullSparse(batch, [][]float32{values}), jobs[worker].PushSparseGrad(batch, [][]float32{gradients[:len(values)]}, 1))
		}
	}
	onServer := func(worker int, keys []uint64, values []float32) error {
		return errors.Join(tables[worker].Pull(ctx, keys, values), tables[worker].Push(ctx, keys, pushes[:len(keys)*(1+width)]))
	}
	timed := func(workers int, train step) time.Duration {
		start, each := time.Now(), batchKeys/workers
		require.NoError(b, errors.Join(cachetest.Together(workers, func(worker int) (err error) {
			for _, keys := range batches {
				err = errors.Join(err, train(worker, keys[worker*each:][:each], values[worker*each*width:][:each*width]))
			}
			return err
		})...))
		return time.Since(start)
	}
	timed(workers, onServer) // creates the rows
	groupBytes.Store(0)
	serverBytes.Store(0)
	var inGroup, inOne, inServer time.Duration
	for b.Loop() {
		inGroup += timed(workers, inCache(group...))
		inOne += timed(1, inCache(alone))
		inServer += timed(workers, onServer)
	}
	keys := float64(b.N * batchCount * batchKeys)
	b.ReportMetric(keys/inGroup.Seconds()/1e6, "Mkeys/s")
	b.ReportMetric(inOne.Seconds()/inGroup.Seconds(), "x-one-cache")
	b.ReportMetric(inServer.Seconds()/inGroup.Seconds(), "x-server")
	b.ReportMetric(float64(groupBytes.Load())/keys, "B/key")
	b.ReportMetric(float64(serverBytes.Load())/keys, "server-B/key")
}
