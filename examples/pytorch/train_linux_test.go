package pytorch

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// A process is Python, running in an empty folder with the client importable.
type process struct {
	*exec.Cmd
	stdout, stderr bytes.Buffer
}

func setUp(t testing.TB) (here string) {
	testenv.Need(t, "CKPT_TEST_PYTHON")
	here, err := os.Getwd()
	require.NoError(t, err)
	testenv.UsePython(t, filepath.Join(here, "../.."), testenv.Build(t, "../../cmd/ckpt"))
	return here
}

func newPython(t *testing.T, env []string, args ...string) *process {
	p := &process{Cmd: exec.CommandContext(t.Context(), os.Getenv("CKPT_TEST_PYTHON"), args...)}
	p.Dir, p.Env, p.Stdout, p.Stderr = t.TempDir(), append(os.Environ(), env...), &p.stdout, &p.stderr
	return p
}

func (p *process) output(t *testing.T) string {
	t.Helper()
	require.NoError(t, p.Wait(), "%s", &p.stderr)
	lines := strings.Split(strings.TrimSpace(p.stdout.String()), "\n")
	return lines[len(lines)-1]
}

// workers returns the IDs of the trainers that torchrun has started.
func (p *process) workers(t *testing.T, script string) []int {
	list, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", p.Process.Pid))
	require.NoError(t, err)
	var pids []int
	for _, field := range strings.Fields(string(list)) {
		pid, err := strconv.Atoi(field)
		require.NoError(t, err)
		if line, _ := os.ReadFile("/proc/" + field + "/cmdline"); bytes.Contains(line, []byte(script)) {
			pids = append(pids, pid)
		}
	}
	return pids
}

type result struct {
	Step        int
	ResumedFrom int `json:"resumed_from"`
	Accuracy    float64
	AUC         float64
	Digest      string
}

func (p *process) result(t *testing.T) (r result) {
	require.NoError(t, json.Unmarshal([]byte(p.output(t)), &r))
	return r
}

func newestStep(root string) int {
	newest, err := checkpoint.Store{FS: fs.Local(root)}.Inspect(context.Background(), checkpoint.Newest)
	if err != nil {
		return 0
	}
	return int(newest.Info.Status.Step)
}

const steps, kills = 400, 2

// torchrun starts a script on two ranks, and restarts them when one dies.
func torchrun(t *testing.T, args ...string) *process {
	// The shared store keeps the dead workers' addresses, which fails restarts.
	env := []string{"TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "TMPDIR=" + t.TempDir()}
	launcher := []string{"-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=5"}
	p := newPython(t, env, append(launcher, args...)...)
	// A commit that waits for a killed rank then ends with torchrun.
	p.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID}
	// OpenMP aborts if it finds the lock file of a killed worker, and /proc lacks its own pid.
	p.Path, p.Args = "/usr/bin/unshare", append([]string{"unshare", "--mount-proc"}, p.Args...)
	require.NoError(t, p.Start())
	return p
}

func newRandom(t *testing.T) *rand.Rand {
	seed := time.Now().UnixNano()
	t.Log("seed", seed)
	return rand.New(rand.NewPCG(uint64(seed), 0))
}

// waitForProgress returns at a random moment once training has passed a step. One
// commit may outlive its trainer; a second shows that a new one is training.
func waitForProgress(t *testing.T, random *rand.Rand, root string, step int) {
	for deadline := time.Now().Add(3 * time.Minute); newestStep(root) <= step+20; {
		require.True(t, time.Now().Before(deadline), "no progress after step %d", step)
		time.Sleep(20 * time.Millisecond)
	}
	time.Sleep(time.Duration(random.IntN(100)) * time.Millisecond)
}

func requireResumedExactly(t *testing.T, want, got result, saved int) {
	require.GreaterOrEqual(t, got.ResumedFrom, saved)
	require.Less(t, got.ResumedFrom, want.Step)
	got.ResumedFrom = 0
	require.Equal(t, want, got)
}

// fashion is short of examples, so that the run has many epochs.
func fashion(t *testing.T, here string) []string {
	return []string{filepath.Join(here, "fashion.py"), "--data", testenv.Need(t, "CKPT_TEST_FASHION"), "--examples=4000"}
}

func withFlags(command []string, root string, steps, saveEvery int) []string {
	return slices.Concat(command, []string{"--root", root, fmt.Sprint("--steps=", steps), fmt.Sprint("--save-every=", saveEvery)})
}

func TestKilledWorkersReachTheWeightsOfAnUnbrokenRun(t *testing.T) {
	here := setUp(t)
	t.Run("DDP with Store", func(t *testing.T) { killWorkers(t, []string{filepath.Join(here, "train.py")}, 0.85) })
	t.Run("FSDP2 with Saver", func(t *testing.T) { killWorkers(t, fashion(t, here), 0.8) })
}

func killWorkers(t *testing.T, command []string, accuracy float64) {
	testenv.LoopbackOnly(t)
	want := torchrun(t, withFlags(command, t.TempDir(), steps, steps)...).result(t)
	require.Greater(t, want.Accuracy, accuracy)

	random, root, saved := newRandom(t), t.TempDir(), 0
	run := torchrun(t, withFlags(command, root, steps, 20)...)
	for range kills {
		waitForProgress(t, random, root, saved)
		workers := run.workers(t, command[0])
		require.Len(t, workers, 2)
		require.NoError(t, syscall.Kill(workers[random.IntN(2)], syscall.SIGKILL))
		saved = newestStep(root)
	}
	requireResumedExactly(t, want, run.result(t), saved)
}

func TestAKilledLoopReachesTheWeightsOfAnUnbrokenRun(t *testing.T) {
	const steps = 900
	command := fashion(t, setUp(t))
	start := func(root string, saveEvery int) *process {
		p := newPython(t, nil, withFlags(command, root, steps, saveEvery)...)
		require.NoError(t, p.Start())
		return p
	}
	want := start(t.TempDir(), steps).result(t)
	require.Greater(t, want.Accuracy, 0.8)

	random, root, saved := newRandom(t), t.TempDir(), 0
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM, syscall.SIGKILL} {
		run := start(root, 7)
		waitForProgress(t, random, root, saved)
		require.NoError(t, run.Process.Signal(signal))
		require.Error(t, run.Wait())
		saved = newestStep(root)
	}
	requireResumedExactly(t, want, start(root, 100).result(t), saved)
}

func TestDistributedCheckpointThroughS3(t *testing.T) {
	root := testenv.Remote(t, "CKPT_TEST_S3")
	here := setUp(t)
	for _, phase := range []struct {
		action string
		ranks  int
	}{{"save", 2}, {"load", 1}} {
		rendezvous := filepath.Join(t.TempDir(), "rendezvous")
		var ranks []*process
		for rank := range phase.ranks {
			env := []string{fmt.Sprint("CKPT_RANK=", rank), fmt.Sprint("CKPT_WORLD_SIZE=", phase.ranks), "CKPT_LAUNCH=" + phase.action}
			ranks = append(ranks, newPython(t, env, filepath.Join(here, "testdata/dcp.py"), phase.action, root, rendezvous))
			require.NoError(t, ranks[rank].Start())
		}
		for _, rank := range ranks {
			require.Equal(t, phase.action+" ok", rank.output(t))
		}
	}
}

func TestDocsFragmentsForStoreRun(t *testing.T) {
	setUp(t)
	testenv.EachManual(t, func(t *testing.T, top string) {
		args := []string{filepath.Join(top, "examples/pytorch/testdata/snippets.py")}
		for _, page := range testenv.StorePages {
			if _, err := os.Stat(filepath.Join(top, page)); err == nil {
				args = append(args, testenv.Snippets(t, filepath.Join(top, page), "python")...)
			}
		}
		p := newPython(t, nil, args...)
		require.NoError(t, p.Start())
		require.Equal(t, "ok", p.output(t))
	})
}
