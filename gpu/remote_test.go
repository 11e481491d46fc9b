package gpu_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/internal/cachetest"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/server"
)

// remoteTable serves a table on loopback and returns a client's handle on it.
func remoteTable(t testing.TB, config ps.SparseConfig) *client.Sparse {
	listeners, _ := cachetest.Listen(t, 1)
	return serveTable(t, listeners[0], config, 1)[0]
}

// serveTable returns a handle for each trainer.
func serveTable(t testing.TB, listener net.Listener, config ps.SparseConfig, trainers int) (tables []*client.Sparse) {
	s, err := server.Open(t.Context(), fs.Local(t.TempDir()), server.Options{Sparse: map[string]ps.SparseConfig{"t": config}, Trainers: trainers})
	require.NoError(t, err)
	ctx, stop := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- s.Serve(ctx, listener) }()
	t.Cleanup(func() {
		stop()
		assert.NoError(t, <-served)
		assert.NoError(t, s.Close())
	})

	for trainer := range trainers {
		c, err := client.Dial(t.Context(), []string{listener.Addr().String()}, client.Options{Trainer: trainer})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, c.Close()) })
		table, err := c.Sparse("t")
		require.NoError(t, err)
		tables = append(tables, table)
	}
	return tables
}

func TestRemoteTableTrainsLikeALocalOne(t *testing.T) {
	options := cachetest.Options(nil)
	local := cachetest.NewJob(t, options)
	table := remoteTable(t, local.Table.Config())
	remote := cachetest.Attach(t, nil, table, options)
	for pass := range 3 {
		batches := cachetest.Batches(uint64(pass), options.Slots, 2, 200)
		for _, job := range []*cachetest.Job{local, remote} {
			require.NoError(t, job.SetDate(t.Context(), 2026, time.May, 1+pass))
			job.Begin(batches...)
		}
		cachetest.SameBits(t, local.Train(batches...), remote.Train(batches...))
		local.End()
		require.NoError(t, remote.EndPass(t.Context()))
	}
	require.NoError(t, local.Table.Scan(func(key uint64, want []float32) error {
		got := make([]float32, len(want))
		require.NoError(t, table.Fetch(t.Context(), []uint64{key}, got))
		cachetest.SameBits(t, want, got)
		return nil
	}))
}

// BenchmarkPullPush sends the same Zipf batches, of 26 keys an example, to the
// host back end and to a server on loopback. x-server compares pull plus push;
// x-server-with-pass also charges the cache for queueing, fetching and writing
// back each pass. Three different passes take turns, and the next is prefetched.
//
// On two cores prefetching has no idle time to hide in, and a pass takes about as much
// processor time as on the server: 45% in pulls and pushes, 20% in preparing keys and reading
// ahead, and 35% in writing back.
func BenchmarkPullPush(b *testing.B) {
	for _, examples := range []int{512, 4096} {
		b.Run(fmt.Sprint("examples=", examples), func(b *testing.B) { benchmarkPullPush(b, examples) })
	}
}

const benchSlots = 26

// zipfPasses returns passes of so many batches, each of so many keys.
func zipfPasses(count, batches, keys int) [][][]uint64 {
	const vocabulary = 10_000_000
	zipf := rand.NewZipf(rand.New(rand.NewPCG(1, 1)), 1.1, 1, vocabulary)
	passes := make([][][]uint64, count)
	for p := range passes {
		passes[p] = make([][]uint64, batches)
		for i := range passes[p] {
			for range keys {
				passes[p][i] = append(passes[p][i], cachetest.Key(5+zipf.Uint64()))
			}
		}
	}
	return passes
}

// benchGradients returns the same push for a table and for a cache.
func benchGradients(keys int) (pushes, gradients []float32) {
	push := slices.Repeat([]float32{0.01}, ps.PushEmbedding+cachetest.Dim)
	push[ps.PushSlot], push[ps.PushShow], push[ps.PushClick] = 0, 1, 0
	return slices.Repeat(push, keys), slices.Repeat(push[ps.PushShow:], keys)
}

func benchmarkPullPush(b *testing.B, examples int) {
	const passExamples = 1 << 18
	passes := zipfPasses(3, passExamples/examples, benchSlots*examples)
	pushes, gradients := benchGradients(benchSlots * examples)
	values := make([]float32, len(gradients))

	ctx, config := b.Context(), ps.SparseConfig{Dim: cachetest.Dim}
	direct := remoteTable(b, config)
	cache := cachetest.Attach(b, nil, remoteTable(b, config), gpu.Options{Prefetch: true})
	var onServer, onCache, wholePass time.Duration
	timed := func(total *time.Duration, work func()) {
		start := time.Now()
		work()
		*total += time.Since(start)
	}
	require.NoError(b, cache.QueuePass(ctx, passes[0]...))
	rounds := 0
	round := func() {
		batches, next := passes[rounds%len(passes)], passes[(rounds+1)%len(passes)]
		rounds++
		timed(&onServer, func() {
			for _, keys := range batches {
				require.NoError(b, direct.Pull(ctx, keys, values))
				require.NoError(b, direct.Push(ctx, keys, pushes))
			}
		})
		timed(&wholePass, func() {
			require.NoError(b, cache.BeginPass(ctx))
			require.NoError(b, cache.QueuePass(ctx, next...))
			timed(&onCache, func() {
				for _, keys := range batches {
					require.NoError(b, cache.PullSparse([][]uint64{keys}, [][]float32{values}))
					require.NoError(b, cache.PushSparseGrad([][]uint64{keys}, [][]float32{gradients}, 1))
				}
			})
			require.NoError(b, cache.EndPass(ctx))
		})
	}
	for range passes {
		round() // creates the rows on both servers
	}
	onServer, onCache, wholePass = 0, 0, 0
	for b.Loop() {
		round()
	}
	keys := float64(b.N * passExamples * benchSlots)
	b.ReportMetric(keys/onCache.Seconds()/1e6, "Mkeys/s")
	b.ReportMetric(keys/onServer.Seconds()/1e6, "server-Mkeys/s")
	b.ReportMetric(onServer.Seconds()/onCache.Seconds(), "x-server")
	b.ReportMetric(onServer.Seconds()/wholePass.Seconds(), "x-server-with-pass")
}
