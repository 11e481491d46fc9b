package cachetest

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/gpu"
	"github.com/ckpt/ckpt/gpu/mesh"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/trainstatus"
)

// workerVariable holds the orders of a process that a test has started as a worker.
const workerVariable = "CKPT_TEST_LOCK_STEP_WORKER"

type orders struct {
	Root, Launch string
	Workers      []string
	Worker       int
	// At step Cue the worker says so, between its pull and its push. With Halts it then waits to be killed.
	Cue   int
	Halts bool
}

const (
	cueLine            = "at the cue"
	passes, passLength = 4, 4
)

func passOf(step int) []Batch {
	return Batches(uint64(step/passLength), Options(nil).Slots, passLength, 100)
}

// trainAlone takes one cache through the steps before end.
func trainAlone(t *testing.T, end int, afterStep func(step int, pulled [][]float32)) *Job {
	job := NewJob(t, Options(Reference))
	for step := range end {
		if step%passLength == 0 {
			job.Begin(passOf(step)...)
		}
		b := passOf(step)[step%passLength]
		afterStep(step, job.Pull(b))
		job.Train(b)
		if step%passLength == passLength-1 {
			job.End()
		}
	}
	return job
}

// TestKills trains in processes that are killed, and start again in another number. Each holds a share
// of the table, and saves after every step. The workers run t's test again, with the flags given.
func TestKills(t *testing.T, backend gpu.Backend, flags ...string) {
	if text := os.Getenv(workerVariable); text != "" {
		var o orders
		require.NoError(t, json.Unmarshal([]byte(text), &o))
		o.work(t, backend)
		return
	}
	root, random := t.TempDir(), rand.New(rand.NewPCG(1, 1))
	for _, life := range []struct {
		workers, cue int
		killsOne     bool
	}{{2, 2, true}, {5, 5, true}, {3, 7, false}, {5, 10, false}, {3, 14, true}, {2, -1, false}} {
		victim := random.IntN(life.workers)
		workers := startWorkers(t, life.workers, flags, func(o *orders) {
			o.Root, o.Cue, o.Halts = root, life.cue, o.Worker == victim && life.killsOne
		})
		switch {
		case life.cue < 0:
			for _, w := range workers {
				require.NoError(t, w.wait(), "%s", &w.output)
			}
		case life.killsOne:
			for _, w := range workers {
				w.awaitCue(t)
			}
			workers[victim].kill()
			for _, w := range slices.Delete(workers, victim, victim+1) {
				require.Error(t, w.wait())
				require.Regexp(t, fmt.Sprintf(`a worker is lost: .*worker %d at \S+ has lost its connection`, victim), w.output.String())
			}
		default: // in the midst of a push or a save
			workers[victim].awaitCue(t)
			time.Sleep(time.Duration(random.IntN(5000)) * time.Microsecond)
			for _, w := range workers {
				_ = w.cmd.Process.Kill()
			}
			for _, w := range workers {
				w.kill()
			}
		}
	}
	got := NewTable(t)
	info, err := checkpoint.Store{FS: fs.Local(root)}.Load(t.Context(), checkpoint.Newest, checkpoint.Part{Name: "table", State: got})
	require.NoError(t, err)
	require.EqualValues(t, passes*passLength, info.Status.Step)
	SameBits(t, Contents(t, trainAlone(t, passes*passLength, func(int, [][]float32) {}).Table), Contents(t, got))
}

// work also compares every pull with that of one cache.
func (o orders) work(t *testing.T, backend gpu.Backend) {
	ctx, workers := t.Context(), len(o.Workers)
	var want []Batch // with the pulled values in place of gradients
	trainAlone(t, passes*passLength, func(step int, pulled [][]float32) {
		want = append(want, Batch{passOf(step)[step%passLength].Keys, pulled}.Share(o.Worker, workers))
	})

	listener, err := net.FileListener(os.NewFile(3, "listener"))
	require.NoError(t, err)
	exchange, err := mesh.Join(ctx, listener, mesh.Options{Workers: o.Workers, Worker: o.Worker})
	require.NoError(t, err)
	defer exchange.Close()
	table, err := ps.NewSparseTable(NewTable(t).Config(), ps.Place{Server: o.Worker, Servers: workers})
	require.NoError(t, err)
	options := Options(backend)
	options.Exchange = exchange
	job := Attach(t, table, gpu.Local(table), options)
	saver := OpenSaver(t, fs.Local(o.Root), checkpoint.Options{Deltas: true, Ranks: checkpoint.Ranks{Rank: o.Worker, WorldSize: workers, Launch: o.Launch}})
	info, err := saver.LoadCheckpoint(ctx, job.Parts()...)
	if err != nil {
		require.ErrorIs(t, err, checkpoint.ErrNoCheckpoint)
	}
	require.Equal(t, info.Status.Step%passLength != 0, job.InPass())

	for step := int(info.Status.Step); step < passes*passLength; step++ {
		var shares []Batch
		for _, b := range passOf(step) {
			shares = append(shares, b.Share(o.Worker, workers))
		}
		if !job.InPass() {
			job.Begin(shares...)
		}
		b := shares[step%passLength]
		require.Equal(t, want[step].Gradients, job.Pull(b), "step %d", step)
		if o.Cue >= 0 && step >= o.Cue {
			fmt.Println(cueLine)
			if o.Halts {
				time.Sleep(time.Hour)
			}
		}
		require.NoError(t, job.PushSparseGrad(b.Keys, b.Gradients, BatchSize))
		if step%passLength == passLength-1 {
			require.NoError(t, job.EndPass(ctx))
		}
		if o.Cue >= 0 && step >= o.Cue+2 { // the kill is late, and the next life needs steps of its own
			time.Sleep(time.Hour)
		}
		_, err := saver.SaveCheckpoint(ctx, trainstatus.Status{Step: int64(step + 1)}, job.Parts()...)
		require.NoError(t, err)
	}
}

type workerProcess struct {
	cmd    *exec.Cmd
	lines  *bufio.Scanner
	output strings.Builder
	wait   func() error
}

func startWorkers(t *testing.T, count int, flags []string, instruct func(*orders)) (workers []*workerProcess) {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	t.Cleanup(cancel)
	listeners, addresses := Listen(t, count)
	launch := uuid.NewString()
	for worker, listener := range listeners {
		o := orders{Launch: launch, Workers: addresses, Worker: worker}
		instruct(&o)
		text, err := json.Marshal(o)
		require.NoError(t, err)
		socket, err := listener.(*net.TCPListener).File()
		require.NoError(t, err)
		w := &workerProcess{cmd: exec.CommandContext(ctx, os.Args[0], append([]string{"-test.run=^" + t.Name() + "$"}, flags...)...)}
		// A killed process cannot delete its temporary files.
		w.cmd.Env = append(os.Environ(), workerVariable+"="+string(text), "TMPDIR="+t.TempDir(), "GORACE=atexit_sleep_ms=0")
		w.cmd.ExtraFiles = []*os.File{socket}
		stdout, err := w.cmd.StdoutPipe()
		require.NoError(t, err)
		w.cmd.Stderr, w.lines = w.cmd.Stdout, bufio.NewScanner(stdout)
		w.wait = sync.OnceValue(func() error {
			for w.lines.Scan() {
				fmt.Fprintln(&w.output, w.lines.Text())
			}
			return w.cmd.Wait()
		})
		require.NoError(t, w.cmd.Start())
		socket.Close()
		listener.Close()
		t.Cleanup(w.kill)
		workers = append(workers, w)
	}
	return workers
}

func (w *workerProcess) awaitCue(t *testing.T) {
	for w.lines.Scan() {
		if w.lines.Text() == cueLine {
			return
		}
		fmt.Fprintln(&w.output, w.lines.Text())
	}
	t.Fatalf("a worker ended before its cue:\n%s", &w.output)
}

func (w *workerProcess) kill() {
	_ = w.cmd.Process.Kill() // it may have ended by itself
	_ = w.wait()
}
