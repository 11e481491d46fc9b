package supervise_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/faultproxy"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// prelude starts every child. "save N" commits step N, and "await FILE" blocks
// until the test creates FILE or removes the working folder. A signal that ends its sleep is no failure.
const prelude = `
save() { mkdir -p out; echo "$1" >out/step; "$CKPT_BIN" done out --step "$1" >/dev/null; }
await() { while [ ! -e "$1" ] && [ -e log ]; do sleep 0.02 || :; done; }
`

// A job is a working folder and a store, for running the real command in.
type job struct {
	*testing.T
	ckpt, dir, root string
	env             []string
}

type process struct {
	*job
	cmd *exec.Cmd
}

func newJob(t *testing.T, ckpt string) *job {
	dir := t.TempDir()
	return &job{T: t, ckpt: ckpt, dir: dir, root: filepath.Join(dir, "root")}
}

func buildCkpt(t *testing.T) string {
	return testenv.Build(t, "github.com/ckpt/ckpt/cmd/ckpt")
}

// start runs a shell script under ckpt run.
func (j *job) start(script string, flags ...string) *process {
	return j.startCommand([]string{"sh", "-c", prelude + script}, flags...)
}

func (j *job) startCommand(command []string, flags ...string) *process {
	return j.startProgram(j.ckpt, slices.Concat([]string{"run", j.root}, flags, []string{"--"}, command)...)
}

func (j *job) startProgram(program string, args ...string) *process {
	log, err := os.OpenFile(j.path("log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	require.NoError(j, err)
	defer log.Close()
	cmd := exec.CommandContext(j.Context(), program, args...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = j.dir, append(os.Environ(), j.env...), log, log
	require.NoError(j, cmd.Start())
	return &process{j, cmd}
}

func (p *process) exits(code int) {
	p.Helper()
	timer := time.AfterFunc(time.Minute, func() { _ = p.cmd.Process.Kill() })
	defer timer.Stop()
	_ = p.cmd.Wait()
	require.Equal(p, code, p.cmd.ProcessState.ExitCode(), p.read("log"))
}

func (p *process) signal(sig syscall.Signal) { require.NoError(p, p.cmd.Process.Signal(sig)) }

func (j *job) path(name string) string { return filepath.Join(j.dir, name) }
func (j *job) touch(name string)       { require.NoError(j, os.WriteFile(j.path(name), nil, 0o600)) }

func (j *job) read(name string) string {
	text, _ := os.ReadFile(j.path(name))
	return strings.TrimSpace(string(text))
}

func (j *job) await(name string) {
	j.Helper()
	exists := func() bool { _, err := os.Stat(j.path(name)); return err == nil }
	require.Eventually(j, exists, time.Minute, 5*time.Millisecond, name)
}

func (j *job) steps() []int {
	out, _ := exec.Command(j.ckpt, "ls", j.root, "--json").Output()
	var checkpoints []struct{ Step int }
	_ = json.Unmarshal(out, &checkpoints)
	var steps []int
	for _, c := range checkpoints {
		steps = append(steps, c.Step)
	}
	return steps
}

func (j *job) glob(pattern string) []string {
	paths, err := filepath.Glob(j.path(pattern))
	require.NoError(j, err)
	return paths
}

func TestRun(t *testing.T) {
	ckpt := buildCkpt(t)
	t.Run("restarts from the newest checkpoint", func(t *testing.T) {
		testenv.Roots(t, func(t *testing.T, root string) {
			t.Parallel()
			j := newJob(t, ckpt)
			j.root = root
			restartsFromNewest(j)
		})
	})
	for name, test := range map[string]func(*job){
		"commits only what is declared":      commitsOnlyWhatIsDeclared,
		"passes on the exit code":            passesOnExitCode,
		"falls back from damage":             fallsBackFromDamage,
		"saves on SIGTERM below a shell":     savesOnTermBelowShell,
		"forwards other signals":             forwardsOtherSignals,
		"kills after the grace period":       killsAfterGrace,
		"kills on a second SIGINT":           killsOnSecondInterrupt,
		"stops during the pause":             stopsDuringPause,
		"stops when fenced":                  stopsWhenFenced,
		"survives SIGKILL in the last save":  survivesKillInLastSave,
		"ends what the child left behind":    endsLeftovers,
		"abandons a stuck commit":            abandonsStuckCommit,
		"abandons a stuck upload":            abandonsStuckUpload,
		"drains uploads":                     drainsUploads,
		"starts nothing without storage":     startsNothingWithoutStorage,
		"fences nobody for a mistyped child": fencesNobodyForTypo,
		"reports a failed last commit":       reportsFailedLastCommit,
		"saves with ranks":                   savesWithRanks,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(newJob(t, ckpt))
		})
	}
}

func restartsFromNewest(j *job) {
	j.env = []string{"TMPDIR=/dev/null/unusable"}
	j.start(`
		echo "$CKPT_RESTARTS:$CKPT_STEP:${CKPT_RESUME:+$(cat "$CKPT_RESUME/step")}" >>starts
		save $((CKPT_STEP + 10))
		[ "$CKPT_RESTARTS" = 2 ] || kill -KILL $$`,
		"--max-restarts=5", "--backoff=1ms", "--keep-last=2").exits(0)
	require.Equal(j, "0:0:\n1:10:10\n2:20:20", j.read("starts"))
	require.Equal(j, []int{20, 30}, j.steps())
	require.Empty(j, j.glob(".ckpt-scratch-*"))
}

func commitsOnlyWhatIsDeclared(j *job) {
	j.start(`save 1; echo 2 >out/step`).exits(0)
	j.start(`cp "$CKPT_RESUME/step" got`).exits(0)
	require.Equal(j, "1", j.read("got"))
}

func passesOnExitCode(j *job) {
	j.start(`echo x >>starts; exit 42`, "--max-restarts=2", "--backoff=1ms").exits(42)
	require.Equal(j, "x\nx\nx", j.read("starts"))
	j.start(`kill -KILL $$`).exits(137)
}

func fallsBackFromDamage(j *job) {
	j.start(`save 1; save 2`).exits(0)
	files := j.glob("root/ckpt-*/*/step")
	require.NoError(j, os.WriteFile(files[1], []byte("7\n"), 0o600))
	j.start(`cp "$CKPT_RESUME/step" got`).exits(0)
	require.Equal(j, "1", j.read("got"))

	require.NoError(j, os.WriteFile(files[0], []byte("7\n"), 0o600))
	j.start(`touch started`).exits(4)
	require.NoFileExists(j, j.path("started"))
}

// The outer shell dies at once. The trainer below it still gets its time.
func savesOnTermBelowShell(j *job) {
	p := j.start(`(trap 'touch asked; await go; save 9; exit' TERM; touch ready; await never); true`,
		"--grace=1h", "--max-restarts=3")
	j.await("ready")
	p.signal(syscall.SIGTERM)
	j.await("asked")
	p.signal(syscall.SIGTERM) // schedulers repeat it
	j.touch("go")
	p.exits(143)
	require.Equal(j, []int{9}, j.steps())
}

func forwardsOtherSignals(j *job) {
	p := j.start(`trap 'touch got' USR1; touch ready; await got; save 1`, "--grace=1ns")
	j.await("ready")
	p.signal(syscall.SIGUSR1)
	p.exits(0)
	require.Equal(j, []int{1}, j.steps())
}

func killsAfterGrace(j *job) {
	p := j.start(`trap '' TERM; save 1; touch ready; await never`, "--grace=300ms")
	j.await("ready")
	asked := time.Now()
	p.signal(syscall.SIGTERM)
	p.exits(137)
	require.GreaterOrEqual(j, time.Since(asked), 300*time.Millisecond)
	require.Equal(j, []int{1}, j.steps())
}

func killsOnSecondInterrupt(j *job) {
	p := j.start(`trap 'touch asked' INT; save 1; touch ready; await never`, "--grace=1h")
	j.await("ready")
	p.signal(syscall.SIGINT)
	j.await("asked")
	p.signal(syscall.SIGINT)
	p.exits(137)
}

func stopsDuringPause(j *job) {
	p := j.start(`exit 7`, "--max-restarts=1", "--backoff=1h")
	require.Eventually(j, func() bool { return strings.Contains(j.read("log"), "restarting") }, time.Minute, 5*time.Millisecond)
	p.signal(syscall.SIGTERM)
	p.exits(7)
}

func stopsWhenFenced(j *job) {
	failing := j.start(`trap '' TERM; save 1; touch ready1; await go1; save 2; echo $? >>codes; exit 9`, "--max-restarts=3")
	j.await("ready1")
	heedless := j.start(`touch ready2; await go2; save 3; await never`)
	j.await("ready2")
	j.start(`save 100`).exits(0)

	j.touch("go1")
	failing.exits(5)
	require.Equal(j, "5", j.read("codes"))
	j.touch("go2")
	heedless.exits(5)
	require.Equal(j, []int{1, 100}, j.steps())
}

func survivesKillInLastSave(j *job) {
	j.start(`save 1`).exits(0)
	p := j.start(`echo $$ >pid; mkdir big; dd if=/dev/zero of=big/zeros bs=1 count=0 seek=4000000000
		trap '"$CKPT_BIN" done big --step 2' TERM; touch ready; await never`)
	j.await("ready")
	p.signal(syscall.SIGTERM)
	writing := func() (found bool) {
		_ = filepath.WalkDir(j.root, func(path string, _ os.DirEntry, _ error) error {
			found = found || filepath.Base(path) == "zeros"
			return nil
		})
		return found
	}
	require.Eventually(j, writing, time.Minute, time.Millisecond)
	p.signal(syscall.SIGKILL)
	p.exits(-1)
	if runtime.GOOS == "linux" {
		orphanGone := func() bool { line, _ := os.ReadFile("/proc/" + j.read("pid") + "/cmdline"); return len(line) == 0 }
		require.Eventually(j, orphanGone, time.Minute, 5*time.Millisecond)
	}

	require.Len(j, j.glob(".ckpt-scratch-*"), 1)
	j.start(`cp "$CKPT_RESUME/step" got`).exits(0)
	require.Equal(j, "1", j.read("got"))
	require.Empty(j, j.glob(".ckpt-scratch-*"))
}

func endsLeftovers(j *job) {
	j.start(`(trap 'touch ended; exit' TERM; touch ready; await never) & await ready`).exits(0)
	require.FileExists(j, j.path("ended"))
}

func drainsUploads(j *job) {
	p := j.start(`mkdir out; dd if=/dev/zero of=out/zeros bs=1 count=0 seek=30000000
		trap 'save 1; exit 75' TERM; touch ready; await never`, "--cache-dir=cache")
	j.await("ready")
	p.signal(syscall.SIGTERM)
	p.exits(75)
	require.Equal(j, []int{1}, j.steps())
}

// startBeforeOutage runs a script on S3, and lets it go on once the server is silent.
func (j *job) startBeforeOutage(script string, flags ...string) (p *process, stuck <-chan bool) {
	root, err := url.Parse(testenv.Remote(j, "CKPT_TEST_S3"))
	require.NoError(j, err)
	query := root.Query()
	proxy := faultproxy.NewHTTP(j, query.Get("endpoint"))
	query.Set("endpoint", proxy.URL)
	root.RawQuery = query.Encode()
	j.root = root.String()

	p = j.start(`touch ready; await outage;`+script, flags...)
	j.await("ready")
	asked := make(chan bool, 1)
	proxy.Set(func(http.ResponseWriter, *http.Request, http.Handler) {
		select {
		case asked <- true:
		default:
		}
		<-j.Context().Done()
	})
	j.touch("outage")
	return p, asked
}

// exitsSoon allows for a busy machine. Storage calls would go on for minutes.
func (p *process) exitsSoon(code int) {
	p.Helper()
	start := time.Now()
	p.exits(code)
	require.Less(p, time.Since(start), 20*time.Second)
}

func abandonsStuckCommit(j *job) {
	p, stuck := j.startBeforeOutage(`trap '' TERM; save 1; await never`, "--grace=200ms")
	<-stuck
	p.signal(syscall.SIGTERM)
	p.exitsSoon(137)
}

func abandonsStuckUpload(j *job) {
	p, stuck := j.startBeforeOutage(`trap '' TERM; save 1; touch saved`, "--grace=200ms", "--cache-dir=cache")
	<-stuck
	j.await("saved")
	p.signal(syscall.SIGTERM)
	p.exitsSoon(1)
	require.Contains(j, j.read("log"), "finish the last upload: the grace period is over")
}

func startsNothingWithoutStorage(j *job) {
	for _, status := range []int{http.StatusForbidden, http.StatusServiceUnavailable} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(status)
		}))
		defer server.Close()
		j.root = "s3://bucket/run?region=us-east-1&use_path_style=true&endpoint=" + server.URL
		j.env = []string{"AWS_ACCESS_KEY_ID=id", "AWS_SECRET_ACCESS_KEY=secret", "AWS_EC2_METADATA_DISABLED=true", "AWS_ENDPOINT_URL=" + server.URL}
		p := j.start(`touch started`)
		if status == http.StatusForbidden {
			p.exits(1)
		} else { // an outage is retried, until a signal ends the wait
			require.Eventually(j, func() bool { return strings.Contains(j.read("log"), "retrying") }, time.Minute, 5*time.Millisecond)
			p.signal(syscall.SIGTERM)
			p.exits(143)
		}
		require.NoFileExists(j, j.path("started"))
	}
}

func fencesNobodyForTypo(j *job) {
	typo := exec.Command(j.ckpt, "run", j.root, "--", "no-such-trainer")
	typo.Dir = j.dir
	out, err := typo.CombinedOutput()
	require.Error(j, err)
	require.Contains(j, string(out), "no-such-trainer")
	require.NoDirExists(j, j.root)
}

func reportsFailedLastCommit(j *job) {
	j.start(`"$CKPT_BIN" done missing; save 1`).exits(0)
	j.start(`"$CKPT_BIN" done missing; true`).exits(1)
	j.start(`mkdir work; "$CKPT_BIN" done work/..`).exits(1)
	require.Contains(j, j.read("log"), "lies inside")
	j.start(`"$CKPT_BIN" done work`, "--scratch=work").exits(1)
	require.Contains(j, j.read("log"), "holds the restored checkpoint")
	require.Equal(j, []int{1}, j.steps())
}

func savesWithRanks(j *job) {
	launch := func(id, script string, flags ...string) {
		var ranks []*process
		for rank := range 2 {
			j.env = []string{fmt.Sprint("CKPT_RANK=", rank), "CKPT_WORLD_SIZE=2", "CKPT_LAUNCH=" + id}
			ranks = append(ranks, j.start(script, flags...))
		}
		for _, rank := range ranks {
			rank.exits(0)
		}
	}
	launch("a", `mkdir $CKPT_RANK; touch $CKPT_RANK/shard$CKPT_RANK; "$CKPT_BIN" done $CKPT_RANK --step 1`)
	require.Equal(j, []int{1}, j.steps())
	launch("b", `ls "$CKPT_RESUME" >own$CKPT_RANK`)
	require.Equal(j, "shard1", j.read("own1"))
	launch("c", `ls "$CKPT_RESUME" >all$CKPT_RANK`, "--merge")
	require.Equal(j, "shard0\nshard1", j.read("all0"))
	j.start(`true`, "--max-restarts=1").exits(2)
}
