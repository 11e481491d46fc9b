package checkpoint_test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/trainstatus"
)

var soakSaves = flag.Int64("soak", 40, "how many saves the soak test makes on each store")

const workerVariable = "CKPT_TEST_WORKER"

// TestMain lets tests run this binary as a trainer or a pruner.
func TestMain(m *testing.M) {
	spec := os.Getenv(workerVariable)
	if spec == "" {
		// A Loop catches signals. The first Notify starts goroutines that never end, so it must not be in a bubble.
		signals := make(chan os.Signal, 1)
		signal.Notify(signals, syscall.SIGTERM)
		signal.Stop(signals)
		os.Exit(m.Run())
	}
	var w workerSpec
	err := json.Unmarshal([]byte(spec), &w)
	if err == nil {
		err = w.run(context.Background())
	}
	_ = json.NewEncoder(os.Stdout).Encode(event{Kind: "ended", Error: fmt.Sprint(err), Fenced: errors.Is(err, checkpoint.ErrFenced)})
}

type workerSpec struct {
	Root   string
	Ranks  checkpoint.Ranks
	Pruner bool
}

type event struct {
	Kind                 string
	Step, Number         int64
	Author               string // the launch that wrote the state that was loaded
	Error                string
	Fenced               bool
	HeapBytes, OpenFiles int64
}

func (w workerSpec) run(ctx context.Context) error {
	fsys, _, err := fsurl.Open(ctx, w.Root)
	if err != nil {
		return err
	}
	for parent := os.Getppid(); w.Pruner; {
		if os.Getppid() != parent {
			return nil
		}
		// Rival prunes may trip over each other; only what they leave matters.
		_, _ = checkpoint.Store{FS: fsys}.Prune(ctx, checkpoint.Policy{Last: 1}, checkpoint.PruneOptions{})
		time.Sleep(100 * time.Millisecond)
	}
	tr, err := openTrainer(ctx, fsys, checkpoint.Options{Keep: checkpoint.Policy{Last: 2}, Deltas: true, MaxChain: 2, Ranks: w.Ranks})
	if err != nil {
		return err
	}
	var author string
	parts := []checkpoint.Part{tr.part(), {Name: "author", State: checkpoint.JSON(&author)}}
	info, err := tr.LoadCheckpoint(ctx, parts...)
	if err != nil && !errors.Is(err, checkpoint.ErrNoCheckpoint) {
		return err
	}
	if tr.value != info.Status.Step || author != info.Status.Labels["launch"] || len(info.Skipped) > 0 {
		return fmt.Errorf("loaded state %d by %q from %+v", tr.value, author, info)
	}
	out := json.NewEncoder(os.Stdout)
	err = out.Encode(event{Kind: "loaded", Step: tr.value, Number: info.Number, Author: author})
	for author = w.Ranks.Launch; err == nil; {
		tr.value++
		status := trainstatus.Status{Step: tr.value, Labels: map[string]string{"launch": author}}
		if info, err = tr.SaveCheckpoint(ctx, status, parts...); err == nil {
			files, _ := os.ReadDir("/dev/fd")
			err = out.Encode(event{Kind: "saved", Step: tr.value, Number: info.Number, HeapBytes: liveHeap(), OpenFiles: int64(len(files))})
		}
	}
	return err
}

type worker struct {
	*exec.Cmd
	t      *testing.T
	events *bufio.Scanner
}

func startWorker(t *testing.T, spec workerSpec) worker {
	encoded, err := json.Marshal(spec)
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), workerVariable+"="+string(encoded))
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return worker{cmd, t, bufio.NewScanner(stdout)}
}

// next returns the zero event once the process has gone.
func (w worker) next() (e event) {
	if w.events.Scan() {
		require.NoError(w.t, json.Unmarshal(w.events.Bytes(), &e))
	}
	return e
}

func (w worker) expect(kind string) event {
	e := w.next()
	require.Equal(w.t, kind, e.Kind, e.Error)
	return e
}

// drain returns the last step that the worker was told is saved, and its last event.
func (w worker) drain() (saved int64, last event) {
	for e := w.next(); e.Kind != ""; e = w.next() {
		if last = e; e.Kind == "saved" {
			saved = e.Step
		}
	}
	return saved, last
}

func (w worker) kill() (saved int64) {
	require.NoError(w.t, w.Process.Kill())
	saved, _ = w.drain()
	return saved
}

func startJob(t *testing.T, root, launch string, worldSize int) (ranks []worker, loaded event) {
	for rank := range worldSize {
		ranks = append(ranks, startWorker(t, workerSpec{Root: root, Ranks: checkpoint.Ranks{Rank: rank, WorldSize: worldSize, Launch: launch, Timeout: time.Minute}}))
	}
	loaded = ranks[0].expect("loaded")
	for _, w := range ranks[1:] {
		require.Equal(t, loaded, w.expect("loaded"))
	}
	return ranks, loaded
}

func TestFourProcessesKilledAtRandom(t *testing.T) {
	testenv.AllRoots(t, func(t *testing.T, root string) {
		t.Parallel()
		rng := rand.New(rand.NewPCG(1, 1))
		var acknowledged int64
		for life := range 4 {
			ranks, loaded := startJob(t, root, fmt.Sprint("launch-", life), 4)
			require.GreaterOrEqual(t, loaded.Step, acknowledged)
			began := time.Now()
			acknowledged = ranks[life].expect("saved").Step
			time.Sleep(time.Duration(rng.Float64() * float64(time.Since(began))))
			acknowledged = max(acknowledged, ranks[life].kill())
			time.Sleep(50 * time.Millisecond) // the others go on without it for a while
			for _, w := range ranks {
				acknowledged = max(acknowledged, w.kill())
			}
		}

		paused, loaded := startJob(t, root, "paused", 4)
		require.GreaterOrEqual(t, loaded.Step, acknowledged)
		paused[0].expect("saved")
		for _, w := range paused {
			require.NoError(t, w.Process.Signal(syscall.SIGSTOP))
		}
		fsys := openRoot(t, root)
		mustOpen(t, fsys, checkpoint.Options{})
		before := loadStep(t, fsys)
		for _, w := range paused {
			require.NoError(t, w.Process.Signal(syscall.SIGCONT))
		}
		for _, w := range paused {
			_, last := w.drain()
			require.True(t, last.Fenced, last.Error)
		}
		require.Equal(t, before, loadStep(t, fsys))
	})
}

// In each life a few ranks are killed at a random point of a save, and the rest soon after.
func TestSixteenProcessesKilledAtRandomOnS3(t *testing.T) {
	const worldSize = 16
	root, lives := testenv.Remote(t, "CKPT_TEST_S3"), 3
	if os.Getenv("CKPT_TEST_LONG") != "" {
		lives = 12
	}
	t.Parallel()
	rng := rand.New(rand.NewPCG(16, 16))
	var acknowledged int64
	for life := range lives {
		ranks, loaded := startJob(t, root, fmt.Sprint("launch-", life), worldSize)
		require.GreaterOrEqual(t, loaded.Step, acknowledged, "an acknowledged save is lost")
		rng.Shuffle(worldSize, func(i, j int) { ranks[i], ranks[j] = ranks[j], ranks[i] })
		began := time.Now()
		acknowledged = ranks[0].expect("saved").Step
		saveTime := int64(time.Since(began))
		first := 1 + rng.IntN(4)
		for _, victims := range [][]worker{ranks[:first], ranks[first:]} {
			time.Sleep(time.Duration(rng.Int64N(saveTime)))
			for _, w := range victims {
				acknowledged = max(acknowledged, w.kill())
			}
		}
	}
	store := checkpoint.Store{FS: openRoot(t, root)}
	infos, err := store.List(t.Context())
	require.NoError(t, err)
	require.GreaterOrEqual(t, infos[len(infos)-1].Status.Step, acknowledged, "an acknowledged save is lost")
	for _, info := range infos {
		damage, err := store.Verify(t.Context(), info.Number)
		require.NoError(t, errors.Join(append(damage, err)...))
	}
	t.Logf("%d saves were acknowledged in %d lives", acknowledged, lives)
}

// Writers are killed, or taken over while they run, beside two pruners and a reader.
func TestSoak(t *testing.T) {
	testenv.Roots(t, func(t *testing.T, root string) {
		t.Parallel()
		rng, fsys := rand.New(rand.NewPCG(2, 2)), openRoot(t, root)
		pruners := []worker{startWorker(t, workerSpec{Root: root, Pruner: true}), startWorker(t, workerSpec{Root: root, Pruner: true})}
		var acknowledged int64
		var first, latest event
		var rival []worker
		for life := 0; acknowledged < *soakSaves; life++ {
			writer, loaded := startJob(t, root, fmt.Sprint("life-", life), 1)
			for _, old := range rival {
				saved, last := old.drain()
				require.True(t, last.Fenced, last.Error)
				acknowledged = max(acknowledged, saved)
			}
			require.GreaterOrEqual(t, loaded.Step, acknowledged, "an acknowledged save is lost")

			// The last life is long, so that a leak would show.
			saves := 1 + rng.Int64N(6)
			if loaded.Step >= *soakSaves/2 {
				saves = *soakSaves / 2
			}
			first = writer[0].expect("saved")
			for latest = first; latest.Step < loaded.Step+saves; latest = writer[0].expect("saved") {
				require.GreaterOrEqual(t, loadStep(t, fsys), latest.Step)
			}
			time.Sleep(time.Duration(rng.Int64N(int64(30 * time.Millisecond))))
			if acknowledged, rival = latest.Step, writer; life%2 == 0 || acknowledged >= *soakSaves {
				acknowledged, rival = max(acknowledged, writer[0].kill()), nil
			}
		}
		for _, p := range pruners {
			p.kill()
		}
		require.GreaterOrEqual(t, loadStep(t, fsys), acknowledged)
		files := checkLeftovers(t, fsys)
		assert.Less(t, latest.HeapBytes-first.HeapBytes, int64(2<<20))
		assert.Less(t, latest.OpenFiles-first.OpenFiles, int64(20)) // connection pools fill up
		t.Logf("%d saves; over the last %d the heap went from %d to %d KiB and open files from %d to %d; %d files remain",
			acknowledged, latest.Step-first.Step, first.HeapBytes>>10, latest.HeapBytes>>10, first.OpenFiles, latest.OpenFiles, files)
	})
}

// checkLeftovers allows two chains and one unfinished save, without a final prune.
func checkLeftovers(t *testing.T, fsys fs.FS) int {
	names := allFiles(t, fsys, ".")
	assert.Less(t, len(names), 50, strings.Join(names, "\n"))
	return len(names)
}
