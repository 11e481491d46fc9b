package cachetest

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/mesh"
)

// Together runs work for each worker at once, and returns their errors.
func Together(workers int, work func(worker int) error) []error {
	errs := make([]error, workers)
	var all sync.WaitGroup
	for worker := range workers {
		all.Go(func() { errs[worker] = work(worker) })
	}
	all.Wait()
	return errs
}

// Listen returns a listener on loopback for each worker.
func Listen(t testing.TB, workers int) (listeners []net.Listener, addresses []string) {
	for range workers {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		t.Cleanup(func() { listener.Close() })
		listeners, addresses = append(listeners, listener), append(addresses, listener.Addr().String())
	}
	return listeners, addresses
}

// Connect returns a mesh for each listener, which is closed when the test ends.
func Connect(t testing.TB, listeners []net.Listener, opts mesh.Options) []*mesh.Mesh {
	for _, listener := range listeners {
		opts.Workers = append(opts.Workers, listener.Addr().String())
	}
	meshes := make([]*mesh.Mesh, len(listeners))
	require.NoError(t, errors.Join(Together(len(listeners), func(worker int) (err error) {
		own := opts
		own.Worker = worker
		meshes[worker], err = mesh.Join(t.Context(), listeners[worker], own)
		if err == nil {
			t.Cleanup(meshes[worker].Close)
		}
		return err
	})...))
	return meshes
}

// A Group is caches in lock step over loopback.
type Group struct {
	Jobs   []*Job
	Meshes []*mesh.Mesh
	t      testing.TB
}

// NewGroup returns a worker for each of the options, on one new table.
func NewGroup(t testing.TB, options ...gpu.Options) *Group {
	listeners, _ := Listen(t, len(options))
	g, table := &Group{Meshes: Connect(t, listeners, mesh.Options{}), t: t}, NewTable(t)
	for worker, own := range options {
		own.Exchange = g.Meshes[worker]
		g.Jobs = append(g.Jobs, Attach(t, table, gpu.Local(table), own))
	}
	return g
}

// GroupOf is for jobs that have their exchanges already.
func GroupOf(t testing.TB, jobs []*Job) *Group { return &Group{Jobs: jobs, t: t} }

// Share returns one worker's part of the batch. The parts, joined slot by slot, are the batch.
// They are uneven, and the second worker has nothing in the first slot.
func (b Batch) Share(worker, workers int) (share Batch) {
	for slot, keys := range b.Keys {
		cut := func(worker int) int {
			if slot == 0 && worker == 1 && workers > 1 {
				worker = 2
			}
			return len(keys) * worker * worker / (workers * workers)
		}
		from, to, width := cut(worker), cut(worker+1), len(b.Gradients[slot])/max(len(keys), 1)
		share.Keys = append(share.Keys, slices.Clone(keys[from:to]))
		share.Gradients = append(share.Gradients, slices.Clone(b.Gradients[slot][from*width:to*width]))
	}
	return share
}

// Try makes a call on all workers, and returns their errors.
func (g *Group) Try(call func(worker int, job *Job) error) []error {
	return Together(len(g.Jobs), func(worker int) error { return call(worker, g.Jobs[worker]) })
}

// Do is Try for a call that must succeed.
func (g *Group) Do(call func(worker int, job *Job) error) {
	g.t.Helper()
	require.NoError(g.t, errors.Join(g.Try(call)...))
}

// Begin has each worker queue only the keys of its own shares.
func (g *Group) Begin(batches ...Batch) {
	g.Do(func(worker int, job *Job) error {
		var keys [][]uint64
		for _, b := range batches {
			keys = append(keys, b.Share(worker, len(g.Jobs)).Keys...)
		}
		return errors.Join(job.QueuePass(g.t.Context(), keys...), job.BeginPass(g.t.Context()))
	})
}

// Push pushes each worker's share.
func (g *Group) Push(b Batch) {
	g.Do(func(worker int, job *Job) error {
		share := b.Share(worker, len(g.Jobs))
		return job.PushSparseGrad(share.Keys, share.Gradients, BatchSize)
	})
}

// Train is Job.Train, with each batch shared out.
func (g *Group) Train(batches ...Batch) (pulled []float32) {
	for _, b := range batches {
		values := make([][][]float32, len(g.Jobs))
		g.Do(func(worker int, job *Job) error {
			share := b.Share(worker, len(g.Jobs))
			values[worker] = share.Blank()
			return job.PullSparse(share.Keys, values[worker])
		})
		for slot := range b.Keys {
			for _, own := range values {
				pulled = append(pulled, own[slot]...)
			}
		}
		g.Push(b)
	}
	return pulled
}

// End ends the pass and returns the table's contents.
func (g *Group) End() []float32 {
	g.Do(func(_ int, job *Job) error { return job.EndPass(g.t.Context()) })
	return Contents(g.t, g.Jobs[0].Table)
}

// TestLockStep compares groups with one cache. Workers take the back ends in turn.
func TestLockStep(t *testing.T, backends ...gpu.Backend) {
	for _, workers := range []int{1, 2, 3, 5} {
		t.Run(fmt.Sprint(workers, " workers"), func(t *testing.T) {
			options := make([]gpu.Options, workers)
			for worker := range options {
				options[worker] = Options(backends[worker%len(backends)])
				options[worker].Prefetch = worker%2 == 0
			}
			want, got := NewJob(t, Options(Reference)), NewGroup(t, options...)
			for pass, perSlot := range []int{3000, 2, 300} {
				batches := Batches(uint64(pass), Options(nil).Slots, 3, perSlot)
				want.Begin(batches...)
				got.Begin(batches...)
				SameBits(t, want.Train(batches...), got.Train(batches...))
				for range 2 { // with keys that were not pulled last, and then with the same again
					require.NoError(t, want.PushSparseGrad(batches[0].Keys, batches[0].Gradients, BatchSize))
					got.Push(batches[0])
				}
				SameBits(t, want.End(), got.End())
			}
		})
	}
}
