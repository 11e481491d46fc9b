package supervise_test

import (
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// playStopped does what a Python loop does after its last save.
func playStopped() error {
	conn, err := net.Dial("unix", filepath.Join(os.Getenv("CKPT_ATTEMPT"), "stop"))
	if err != nil {
		return err
	}
	_, err = io.ReadAll(conn)
	return err
}

func (j *job) startWithoutRoot(script string, flags ...string) *process {
	return j.startProgram(j.ckpt, slices.Concat([]string{"run"}, flags, []string{"--", "sh", "-c", prelude + script})...)
}

func TestRunWithoutRoot(t *testing.T) {
	ckpt := buildCkpt(t)
	for name, test := range map[string]func(*job){
		"restarts, and claims no root":            restartsWithoutRoot,
		"refuses what needs a root":               refusesWhatNeedsRoot,
		"shares the grace period":                 sharesGrace,
		"reaps orphans while the child runs":      reapsOrphans,
		"exits with 75 for a trainer that saved":  exitsWith75,
		"ends a launcher after a signal":          endsLauncherAfterSignal,
		"lets a launcher go on without a signal":  letsLauncherGoOn,
		"keeps the code of a trainer that failed": keepsCodeOfFailure,
	} {
		t.Run(name, func(t *testing.T) { test(newFamilyJob(t, ckpt)) })
	}
}

func restartsWithoutRoot(j *job) {
	j.env = append(j.env, "JOB_COMPLETION_INDEX=1") // a launcher's variables are the trainer's business
	j.startWithoutRoot(`echo "$CKPT_RESTARTS$CKPT_RUN$CKPT_ROOT$CKPT_STEP" >>starts; exit 3`, "--max-restarts=1", "--backoff=1ms").exits(3)
	require.Equal(j, "0\n1", j.read("starts"))
}

func refusesWhatNeedsRoot(j *job) {
	j.startWithoutRoot(`touch started`, "--cache-dir=cache").exits(2)
	require.Contains(j, j.read("log"), "--cache-dir needs a ROOT")
	require.NoFileExists(j, j.path("started"))
	j.startWithoutRoot(`save 1`).exits(2)
}

func sharesGrace(j *job) {
	const script = `echo "$CKPT_GRACE $TORCH_ELASTIC_SHUTDOWN_TIMEOUT" >grace`
	for _, test := range []struct{ variable, flag, want string }{
		{"CKPT_GRACE=", "--backoff=1s", "300 300"},
		{"CKPT_GRACE=", "--grace=1500ms", "1.5 2"},
		{"CKPT_GRACE=900", "--backoff=1s", "900 900"},
		{"CKPT_GRACE=900", "--grace=1m", "60 60"},
		{"CKPT_GRACE=20", "--grace=1m", "20 60"},
		{"TORCH_ELASTIC_SHUTDOWN_TIMEOUT=7", "--grace=1m", "60 7"},
	} {
		j.env = []string{test.variable}
		j.startWithoutRoot(script, test.flag).exits(0)
		require.Equal(j, test.want, j.read("grace"), test)
	}
	j.env = []string{"CKPT_GRACE=5m"}
	j.startWithoutRoot(script).exits(2)
}

func reapsOrphans(j *job) {
	j.startWithoutRoot(`(await go & echo $! >orphan); touch go; while [ -e /proc/$(cat orphan) ]; do sleep 0.02; done`).exits(0)
}

func exitsWith75(j *job) {
	const script = `echo >>starts started; "$PLAY" stopped; exit 1`
	j.startWithoutRoot(script, "--max-restarts=1").exits(75)
	j.start(script, "--max-restarts=1").exits(75)
	require.Equal(j, "started\nstarted", j.read("starts"))
}

func endsLauncherAfterSignal(j *job) {
	for _, sig := range []syscall.Signal{syscall.SIGUSR1, syscall.SIGTERM} {
		p := j.startWithoutRoot(`exec "$PLAY" torchrun sh -c '` + prelude + `
			trap "\"$PLAY\" stopped; exit 75" USR1 TERM; touch ready; await never'`)
		j.await("ready")
		p.signal(sig)
		p.exits(75)
		require.NoError(j, os.RemoveAll(j.path("ready")))
	}
}

// torchrun stops its workers and starts new ones when a node joins or leaves.
func letsLauncherGoOn(j *job) {
	j.startWithoutRoot(`exec "$PLAY" torchrun sh -c '
		[ -e again ] || { touch again; "$PLAY" stopped; exit 75; }
		until grep -q "started the trainers again" log || [ ! -e log ]; do sleep 0.02; done'`).exits(0)
}

func keepsCodeOfFailure(j *job) {
	p := j.startWithoutRoot(`trap 'exit 1' TERM; touch ready; await never`)
	j.await("ready")
	p.signal(syscall.SIGTERM)
	p.exits(1)
}
