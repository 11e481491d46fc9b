package soak

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/internal/testing/faultproxy"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

var (
	kills = flag.Int("kills", 20, "how many jobs to kill on each store")
	seed  = flag.Uint64("seed", 1, "picks the options and the faults")
)

const (
	livesOfARoot = 10
	// A job that shows no progress for so long has hung.
	patience = 3 * time.Minute
)

func TestKillsAndOutages(t *testing.T) {
	testenv.Need(t, "CKPT_TEST_LONG")
	// The agent needs the drivers of all five stores.
	ckpt := filepath.Join(t.TempDir(), "ckpt")
	out, err := exec.Command("go", "build", "-o", ckpt, testenv.Module+"/cmd/ckpt").CombinedOutput()
	require.NoError(t, err, "%s", out)
	testenv.UsePython(t, testenv.Checkout(t), ckpt)

	testenv.AllRoots(t, func(t *testing.T, base string) {
		var killed, outages int
		for number := uint64(0); killed < *kills && !t.Failed(); number++ {
			t.Run(fmt.Sprint(number), func(t *testing.T) {
				r := newRun(t, base, rand.New(rand.NewPCG(*seed, number<<8|uint64(base[0]))))
				for range livesOfARoot {
					r.liveAndDie()
				}
				r.checkRoot()
				killed, outages = killed+livesOfARoot, outages+r.outages
			})
		}
		t.Logf("%d kills and %d outages", killed, outages)
	})
}

// A run is one root, and the jobs that follow each other on it.
type run struct {
	t   *testing.T
	rng *rand.Rand
	// proxy is nil on local disk.
	proxy    *faultproxy.TCP
	isPython bool
	common   spec
	// Each rank has its own folder in these, as if it were a host.
	caches, memories string

	lives, outages int
	acknowledged   atomic.Int64
}

func newRun(t *testing.T, base string, rng *rand.Rand) *run {
	r := &run{t: t, rng: rng, isPython: rng.IntN(3) == 0}
	r.common = spec{Root: r.placeRoot(base), WorldSize: 1 + rng.IntN(3), KeepLast: 1 + rng.IntN(2), Every: 1}
	r.common.Overlap = r.isPython && r.common.WorldSize == 1 && rng.IntN(2) == 0
	if rng.IntN(2) == 0 {
		r.caches = t.TempDir()
	}
	if rng.IntN(2) == 0 {
		r.memories, r.common.MemoryCopies, r.common.Every = testenv.MemoryDir(t), rng.IntN(min(2, r.common.WorldSize)), 4
	}
	t.Logf("Python: %t, cache: %t, memory: %t, %+v", r.isPython, r.caches != "", r.memories != "", r.common)
	return r
}

// placeRoot returns a new root below base, behind a proxy if it has a server.
func (r *run) placeRoot(base string) string {
	root, err := url.Parse(base)
	require.NoError(r.t, err)
	root = root.JoinPath(filepath.Base(r.t.Name()))
	if root.Scheme == "" {
		return root.Path
	}
	query := root.Query()
	server := cmp.Or(query.Get("domain"), strings.TrimPrefix(query.Get("endpoint"), "http://"), root.Host)
	r.proxy = faultproxy.NewTCP(r.t, server, faultproxy.Link{})
	switch root.Scheme {
	case "hdfs":
		root.Host = r.proxy.Addr()
	case "azblob":
		query.Set("domain", r.proxy.Addr())
	default:
		query.Set("endpoint", "http://"+r.proxy.Addr())
	}
	root.RawQuery = query.Encode()
	return root.String()
}

func (r *run) liveAndDie() {
	ranks := r.startJob()
	began := time.Now()
	ranks[0].expect("saved")
	ranks[0].expect("saved")
	saveTime := min(time.Since(began), time.Second)
	pause := func(most time.Duration) { time.Sleep(time.Duration(r.rng.Int64N(int64(most)))) }

	if r.proxy != nil && r.rng.IntN(7) == 0 {
		r.outages++
		pause(saveTime)
		r.proxy.SetDown(true)
		defer r.proxy.SetDown(false)
		pause(2 * time.Second)
		if r.rng.IntN(2) == 0 { // else the job dies in the outage
			r.proxy.SetDown(false)
			ranks[0].expectSaveAbove(r.acknowledged.Load())
		}
	}
	withAgents := r.rng.IntN(2) == 0
	pause(saveTime)
	for _, rank := range r.rng.Perm(len(ranks)) {
		// These ranks are not in lock step. One that trained on would leave an agent that waits a minute for the dead.
		if withAgents || !r.isPython {
			pause(saveTime)
		}
		ranks[rank].kill(withAgents)
	}
}

// startJob returns once all ranks have loaded the same step, and checked its values.
func (r *run) startJob() (ranks []*worker) {
	s, before := r.common, r.acknowledged.Load()
	r.lives++
	s.Launch = fmt.Sprint("life-", r.lives)
	for _, option := range []*bool{&s.Compress, &s.Incremental, &s.Async, &s.InPlace} {
		*option = r.rng.IntN(2) == 0
	}
	for rank := range s.WorldSize {
		s.Rank = rank
		if r.caches != "" {
			s.CacheDir = filepath.Join(r.caches, fmt.Sprint(rank))
		}
		if r.memories != "" {
			s.MemoryDir = filepath.Join(r.memories, fmt.Sprint(rank))
		}
		ranks = append(ranks, r.startWorker(s))
	}
	step := ranks[0].expect("loaded")
	for _, w := range ranks[1:] {
		require.Equal(r.t, step, w.expect("loaded"))
	}
	require.GreaterOrEqual(r.t, step, before, "life %d has lost an acknowledged save: %+v", r.lives, s)
	return ranks
}

// checkRoot requires every checkpoint to verify. One more job first takes in what only caches hold.
func (r *run) checkRoot() {
	for _, w := range r.startJob() {
		w.kill(true)
	}
	fsys, closeFS, err := fsurl.Open(r.t.Context(), r.common.Root)
	require.NoError(r.t, err)
	store := checkpoint.Store{FS: fsys}
	infos, err := store.List(r.t.Context())
	require.NoError(r.t, err)
	require.NotEmpty(r.t, infos)
	for _, info := range infos {
		damage, err := store.Verify(r.t.Context(), info.Number)
		require.NoError(r.t, errors.Join(append(damage, err)...))
	}
	require.NoError(r.t, errors.Join(fsys.Remove(r.t.Context(), "."), closeFS()))
}

// A worker is one rank's process.
type worker struct {
	t      *testing.T
	cmd    *exec.Cmd
	stderr bytes.Buffer
	// lines has as many as there is room for, and is closed once the worker has gone.
	lines chan line
	agent int
}

type line struct {
	word  string
	step  int64
	agent int
}

func (r *run) startWorker(s spec) *worker {
	encoded, err := json.Marshal(s)
	require.NoError(r.t, err)
	w := &worker{t: r.t, cmd: exec.CommandContext(r.t.Context(), os.Args[0]), lines: make(chan line, 1000)}
	if r.isPython {
		w.cmd = exec.CommandContext(r.t.Context(), "python", "testdata/worker.py")
	}
	w.cmd.Env = append(os.Environ(), specVariable+"="+string(encoded))
	// An agent that outlives its trainer keeps the pipe for errors open.
	w.cmd.Stderr, w.cmd.WaitDelay = &w.stderr, time.Millisecond
	stdout, err := w.cmd.StdoutPipe()
	require.NoError(r.t, err)
	require.NoError(r.t, w.cmd.Start())
	go func() {
		defer close(w.lines)
		for scanner := bufio.NewScanner(stdout); scanner.Scan(); {
			var l line
			_, _ = fmt.Sscan(scanner.Text(), &l.word, &l.step, &l.agent) // only some lines name an agent
			// Until all ranks have a save, no rank's word counts. So rank 0's does for all.
			if l.word == "saved" && s.Rank == 0 {
				r.acknowledged.Store(max(l.step, r.acknowledged.Load()))
			}
			select {
			case w.lines <- l:
			default:
			}
		}
	}()
	return w
}

// expect returns the step of the next line that has the word.
func (w *worker) expect(word string) int64 {
	for timeout := time.After(patience); ; {
		select {
		case l, isOpen := <-w.lines:
			if !isOpen {
				w.t.Fatalf("a worker has ended by itself: %v\n%s", w.cmd.Wait(), &w.stderr)
			}
			w.agent = cmp.Or(l.agent, w.agent)
			if l.word == word {
				return l.step
			}
		case <-timeout:
			_ = w.cmd.Process.Signal(syscall.SIGQUIT) // a Go worker then says where it hangs
			w.t.Fatalf("a worker has not %s in %v: %v\n%s", word, patience, w.cmd.Wait(), &w.stderr)
		}
	}
}

func (w *worker) expectSaveAbove(step int64) {
	for saved := step; saved <= step; {
		saved = w.expect("saved")
	}
}

// kill returns once all that the worker has printed is counted.
func (w *worker) kill(withAgent bool) {
	if withAgent && w.agent != 0 {
		_ = syscall.Kill(w.agent, syscall.SIGKILL) // it is the worker's child, so its ID is not yet free
	}
	_ = w.cmd.Process.Kill() // it may have noticed the death of another
	for range w.lines {
		continue
	}
	_ = w.cmd.Wait()
}
