package supervise_test

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// TestMain lets the test binary play the parts that a shell cannot.
func TestMain(m *testing.M) {
	roles := map[string]func() error{"trainer": playTrainer, "torchrun": playTorchrun, "wrapper": playWrapper, "stopped": playStopped}
	if len(os.Args) < 2 || roles[os.Args[1]] == nil {
		os.Exit(m.Run())
	}
	if err := roles[os.Args[1]](); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(99)
	}
}

func catchSignals() <-chan os.Signal {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGUSR1)
	return signals
}

// playTrainer saves on a signal, with its number as the step, unless its worker has
// died. It leaves the worker behind.
func playTrainer() error {
	signals := catchSignals()
	worker := exec.Command("sh", "-c", prelude+`echo $$ >worker; touch ready; await ask; touch alive; await never`)
	if err := worker.Start(); err != nil {
		return err
	}
	sig := (<-signals).(syscall.Signal)
	// A signal that the worker got too would have been sent before it can answer.
	return exec.Command("sh", "-c", prelude+fmt.Sprintf(`touch ask
		until [ -e alive ]; do grep -q . /proc/%d/cmdline || exit 1; sleep 0.02; done
		save %d`, worker.Process.Pid, sig)).Run()
}

// playTorchrun starts its arguments in a new session, again after each failure,
// and repeats a signal to their whole process group.
func playTorchrun() error {
	signals := catchSignals()
	for {
		worker := exec.Command(os.Args[2], os.Args[3:]...)
		worker.Env = append(os.Environ(), "TORCHELASTIC_RUN_ID=1")
		worker.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
		if err := worker.Start(); err != nil {
			return err
		}
		exited := make(chan error, 1)
		go func() { exited <- worker.Wait() }()
		select {
		case sig := <-signals:
			_ = syscall.Kill(-worker.Process.Pid, sig.(syscall.Signal))
			return fmt.Errorf("got %v", sig)
		case err := <-exited:
			if err == nil {
				return nil
			}
		}
	}
}

// playWrapper starts its arguments, and exits on a signal without passing it on.
func playWrapper() error {
	signals := catchSignals()
	err := exec.Command(os.Args[2], os.Args[3:]...).Start()
	<-signals
	return err
}

// isRunning reports whether the process whose pid is in a file still runs.
func (j *job) isRunning(pidFile string) bool {
	pid := j.read(pidFile)
	require.NotEmpty(j, pid)
	line, _ := os.ReadFile("/proc/" + pid + "/cmdline")
	return len(line) > 0
}

func newFamilyJob(t *testing.T, ckpt string) *job {
	t.Parallel()
	self, err := os.Executable()
	require.NoError(t, err)
	j := newJob(t, ckpt)
	j.env = []string{"PLAY=" + self}
	return j
}

func TestSignalsReachTheTrainerAndNotItsWorkers(t *testing.T) {
	ckpt := buildCkpt(t)
	const diesOfSignal = -1
	for name, test := range map[string]struct {
		script string
		code   int
	}{
		"directly":                 {`exec "$PLAY" trainer`, 0},
		"below a shell":            {`"$PLAY" trainer; exit 9`, diesOfSignal},
		"below a shell with traps": {`trap 'exit 7' TERM INT USR1; "$PLAY" trainer; exit 9`, 7},
		"below a script with traps": {`printf '#!/bin/bash\ntrap : TERM INT USR1\n"$PLAY" trainer\nexit 8' >job
			chmod +x job; exec ./job`, 8},
		"below a program with no handler": {`exec flock lock "$PLAY" trainer`, diesOfSignal},
		"below timeout":                   {`exec timeout 1h "$PLAY" trainer`, 0},
		"below torchrun":                  {`exec "$PLAY" torchrun "$PLAY" trainer`, 0},
		"below a shell and torchrun":      {`"$PLAY" torchrun "$PLAY" trainer; exit 9`, diesOfSignal},
		"in a session of its own":         {`trap : TERM INT USR1; setsid "$PLAY" trainer`, 0},
	} {
		for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGUSR1} {
			t.Run(name+"/"+unix.SignalName(sig), func(t *testing.T) {
				j := newFamilyJob(t, ckpt)
				p := j.start(test.script, "--grace=1h")
				j.await("ready")
				p.signal(sig)
				if test.code == diesOfSignal {
					p.exits(128 + int(sig))
				} else {
					p.exits(test.code)
				}
				require.Equal(j, []int{int(sig)}, j.steps(), j.read("log"))
				require.False(j, j.isRunning("worker"))
			})
		}
	}
}

func TestFamily(t *testing.T) {
	ckpt := buildCkpt(t)
	for name, test := range map[string]func(*job){
		"passes the signal on when a wrapper exits":  passesOnWhenWrapperExits,
		"signals the whole group on request":         signalsWholeGroup,
		"stops a launcher that restarts its workers": stopsRestartingLauncher,
		"spares a daemon a request to save":          sparesDaemon,
		"spares a save that a trap leaves running":   sparesSaveInBackground,
		"ends other sessions before a restart":       endsOtherSessions,
		"ends with a supervisor that is killed":      endsWithKilledSupervisor,
		"leaves strangers alone":                     leavesStrangersAlone,
	} {
		t.Run(name, func(t *testing.T) { test(newFamilyJob(t, ckpt)) })
	}
}

func passesOnWhenWrapperExits(j *job) {
	p := j.start(`exec "$PLAY" wrapper "$PLAY" trainer`, "--grace=1h")
	j.await("ready")
	p.signal(syscall.SIGTERM)
	p.exits(0)
	require.Equal(j, []int{int(syscall.SIGTERM)}, j.steps())
}

func signalsWholeGroup(j *job) {
	p := j.start(`exec "$PLAY" trainer`, "--signal-group")
	j.await("ready")
	p.signal(syscall.SIGTERM)
	p.exits(99)
	require.Empty(j, j.steps())
}

func stopsRestartingLauncher(j *job) {
	p := j.start(`exec "$PLAY" torchrun sh -c '`+prelude+`touch ready; await never'`, "--grace=1h")
	j.await("ready")
	p.signal(syscall.SIGTERM)
	p.exits(99)
}

func sparesDaemon(j *job) {
	p := j.start(`trap 'touch got' USR1
		setsid sh -c '` + prelude + `touch ready; await got; touch alive' & await alive`)
	j.await("ready")
	p.signal(syscall.SIGUSR1)
	p.exits(0)
}

func sparesSaveInBackground(j *job) {
	p := j.start(`trap '(sleep 0.5; save 1) & exit' TERM; touch ready; await never`)
	j.await("ready")
	p.signal(syscall.SIGTERM)
	_ = p.cmd.Wait()
	require.Equal(j, []int{1}, j.steps())
}

// detach starts a process in a session of its own, which ignores SIGTERM and
// writes its pid to a file.
func detach(pidFile string) string {
	return `setsid sh -c '` + prelude + `trap "" TERM; echo $$ >new$$; mv new$$ ` + pidFile + `; await never' & await ` + pidFile + "\n"
}

func endsOtherSessions(j *job) {
	j.start(`if [ "$CKPT_RESTARTS" = 1 ] && kill -0 "$(cat first)"; then exit 9; fi
		[ "$CKPT_RESTARTS" = 0 ] || { env -u CKPT_ATTEMPT `+detach("second")+`exit 0; }
		`+detach("first")+`exit 1`, "--max-restarts=1", "--backoff=1ms", "--grace=100ms").exits(0)
	require.False(j, j.isRunning("second"))
}

func endsWithKilledSupervisor(j *job) {
	p := j.start(detach("session") +
		`env -u CKPT_ATTEMPT sh -c '` + prelude + `echo $$ >group; touch grouped; await never' & await grouped
		(env -u CKPT_ATTEMPT ` + detach("below") + `touch ready; wait) & wait`)
	j.await("ready")
	p.signal(syscall.SIGKILL)
	p.exits(-1)
	for _, name := range []string{"session", "group", "below"} {
		require.Eventually(j, func() bool { return !j.isRunning(name) }, 20*time.Second, 5*time.Millisecond, name)
	}
}

func leavesStrangersAlone(j *job) {
	j.startProgram("sh", "-c", prelude+detach("stranger")+`exec "$0" run root --grace=1ms -- true`, j.ckpt).exits(0)
	require.True(j, j.isRunning("stranger"))
}

// Importing torch takes most of the time, so one trainer has both a forked and a
// spawned loader, and gets both signals.
func TestDataLoaderOutlivesTheSignal(t *testing.T) {
	python := testenv.Need(t, "CKPT_TEST_PYTHON")
	ckpt := buildCkpt(t)
	trainer, err := filepath.Abs("testdata/loader.py")
	require.NoError(t, err)
	for name, launcher := range map[string][]string{
		"directly":         {python},
		"through torchrun": {python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if len(launcher) > 1 {
				testenv.LoopbackOnly(t)
			}
			j := newJob(t, ckpt)
			j.env = []string{"OMP_NUM_THREADS=1", "TMPDIR=" + t.TempDir()}
			p := j.startCommand(append(launcher, trainer), "--grace=1h")
			for _, sig := range []syscall.Signal{syscall.SIGUSR1, syscall.SIGTERM} {
				j.await("ready")
				require.NoError(j, os.Remove(j.path("ready")))
				p.signal(sig)
			}
			p.exits(0)
			require.Equal(j, []int{int(syscall.SIGUSR1), int(syscall.SIGTERM)}, j.steps())
			require.Len(j, j.glob("worker-*"), 4)
			for worker := range 4 {
				require.False(j, j.isRunning("worker-"+strconv.Itoa(worker)))
			}
		})
	}
}
