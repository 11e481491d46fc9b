package main

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/role"
)

// TestMain lets the test binary stand in for the command.
func TestMain(m *testing.M) {
	if os.Getenv("CTR_TEST_MAIN") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

// small is a job of 50 quick steps with 17 checkpoints.
var small = []string{"-rows=2000", "-hidden=8", "-epochs=2", "-every=3"}

const smallSteps = 50

// A process is one run of the command.
type process struct {
	cmd            *exec.Cmd
	stdout, stderr bytes.Buffer
	exited         chan struct{}
	err            error
}

func start(t *testing.T, env []string, args ...string) *process {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	p := &process{cmd: exec.CommandContext(ctx, os.Args[0], args...), exited: make(chan struct{})}
	p.cmd.Env = append([]string{"CTR_TEST_MAIN=1", "GORACE=atexit_sleep_ms=0"}, env...)
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	require.NoError(t, p.cmd.Start())
	go func() {
		defer cancel()
		defer close(p.exited)
		p.err = p.cmd.Wait()
	}()
	t.Cleanup(func() {
		if p.signal(os.Kill); t.Failed() {
			t.Logf("%v: %v\n%s", env, p.err, &p.stderr)
		}
	})
	return p
}

func (p *process) signal(s os.Signal) {
	_ = p.cmd.Process.Signal(s) // it may have ended by itself
	<-p.exited
}

func (p *process) result(t *testing.T) result {
	<-p.exited
	require.NoError(t, p.err)
	lines := strings.Split(strings.TrimSpace(p.stdout.String()), "\n")
	var r result
	require.NoError(t, json.Unmarshal([]byte(lines[len(lines)-1]), &r))
	return r
}

func unbroken(t *testing.T, args ...string) result {
	r := start(t, nil, append(args, "-root", t.TempDir())...).result(t)
	require.Zero(t, r.ResumedFrom)
	return r
}

func savedStep(t *testing.T, root string) int64 {
	infos, err := checkpoint.Store{FS: fs.Local(root)}.List(t.Context())
	require.NoError(t, err)
	if len(infos) == 0 {
		return 0
	}
	return infos[len(infos)-1].Status.Step
}

// awaitMoment waits for a new checkpoint, if asked to, and then a random while
// longer. So the moments cover starting, loading, training and saving.
func awaitMoment(t *testing.T, root string, random *rand.Rand, afterCommit bool) {
	deadline := time.Now().Add(2 * time.Minute)
	for goal := min(savedStep(t, root)+1, smallSteps); afterCommit && savedStep(t, root) < goal; {
		require.True(t, time.Now().Before(deadline), "the job is stuck")
		time.Sleep(5 * time.Millisecond)
	}
	time.Sleep(time.Duration(random.IntN(80_000)) * time.Microsecond)
}

// roleVariables returns the environment of each process: servers, trainers, then
// second stages.
func roleVariables(t *testing.T, servers, trainers int, pipeline bool) (envs [][]string) {
	var addresses []string
	for range servers {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer listener.Close()
		addresses = append(addresses, listener.Addr().String())
	}
	shared := []string{"PADDLE_PSERVERS_IP_PORT_LIST=" + strings.Join(addresses, ","), fmt.Sprint("PADDLE_TRAINERS_NUM=", trainers), "POD_IP=127.0.0.1"}
	// Stages talk through the servers, so their endpoints are only names.
	var first, second []string
	for i := range trainers {
		first, second = append(first, fmt.Sprint("127.0.0.1:", 100+i)), append(second, fmt.Sprint("127.0.0.1:", 200+i))
	}
	if pipeline {
		shared = append(shared, "STAGE_NUM=2", "PADDLE_ALL_HETER_TRAINER_IP_PORT_LIST="+strings.Join(second, ","))
	}
	add := func(address string, own ...string) {
		_, port, _ := net.SplitHostPort(address)
		envs = append(envs, append(append(own, "PADDLE_PORT="+port), shared...))
	}
	for _, address := range addresses {
		add(address, "TRAINING_ROLE=PSERVER")
	}
	for i, address := range first {
		add(address, "TRAINING_ROLE=TRAINER", fmt.Sprint("PADDLE_TRAINER_ID=", i), "STAGE_ID=1", "PADDLE_NEXT_HETER_TRAINER_IP_PORT_LIST="+strings.Join(second, ","))
	}
	for _, address := range second {
		if pipeline {
			add(address, "TRAINING_ROLE=HETER_TRAINER", "STAGE_ID=2", "HETER_DEVICE_TYPE=cpu", "PADDLE_PREVIOUS_HETER_TRAINER_IP_PORT_LIST="+strings.Join(first, ","))
		}
	}
	return envs
}

func startAll(t *testing.T, envs [][]string, args []string) (all []*process) {
	for _, env := range envs {
		all = append(all, start(t, env, args...))
	}
	return all
}

var seeds = flag.Uint64("seeds", 1, "how many schedules of kills to try")

// Each process is killed and restarted in turn while the others go on. Then all are
// killed, and the job ends on three servers.
func TestKillingAnyProcessKeepsTheDigest(t *testing.T) {
	for name, test := range map[string]struct {
		pipeline bool
		flags    []string
	}{
		"plain":              {},
		"pipeline":           {pipeline: true},
		"cache":              {flags: []string{"-cache=host"}},
		"pipeline of caches": {pipeline: true, flags: []string{"-cache=host"}},
	} {
		t.Run(name, func(t *testing.T) {
			if name != "plain" {
				testenv.Need(t, "CKPT_TEST_LONG")
			}
			flags := slices.Concat(test.flags, small)
			want := unbroken(t, append(flags, "-trainers=2")...)
			for seed := range *seeds {
				random, root := rand.New(rand.NewPCG(seed, 0)), t.TempDir()
				args := append(flags, "-root", root)
				envs := roleVariables(t, 2, 2, test.pipeline)
				all := startAll(t, envs, args)
				for turn, victim := range random.Perm(len(all)) {
					awaitMoment(t, root, random, turn%3 != 2)
					all[victim].signal(os.Kill)
					all[victim] = start(t, envs[victim], args...)
				}
				awaitMoment(t, root, random, true)
				for _, p := range all {
					p.signal(os.Kill)
				}

				all = startAll(t, roleVariables(t, 3, 2, test.pipeline), args)
				got := all[3].result(t)
				t.Logf("seed %d: the last restart was from step %d of %d", seed, got.ResumedFrom, got.Step)
				require.Positive(t, got.ResumedFrom)
				got.ResumedFrom = 0
				require.Equal(t, want, got)
				for _, p := range all {
					<-p.exited
					require.NoError(t, p.err)
				}
			}
		})
	}
}

func TestOneCommandSurvivesSignals(t *testing.T) {
	for _, variant := range []string{"-servers=2", "-cache=host"} {
		flags := append([]string{variant}, small...)
		want := unbroken(t, flags...)
		require.EqualValues(t, smallSteps, want.Step)
		random, root := rand.New(rand.NewPCG(1, 0)), t.TempDir()
		for _, signal := range []os.Signal{os.Kill, syscall.SIGTERM, os.Kill} {
			p := start(t, nil, append(flags, "-root", root)...)
			awaitMoment(t, root, random, true)
			p.signal(signal)
		}
		got := start(t, nil, append(flags, "-root", root)...).result(t)
		require.Positive(t, got.ResumedFrom)
		require.Equal(t, want.Digest, got.Digest)
	}
}

// A lone cache ends each pass with the same rows wherever that is, and so must several. The last
// batch has two examples, so one of the three trainers sits it out.
func TestCachesTrainOneModelWhateverThePassLength(t *testing.T) {
	flags := []string{"-cache=host", "-trainers=3", "-rows=642", "-hidden=8"}
	require.Equal(t, unbroken(t, append(flags, "-every=2")...), unbroken(t, append(flags, "-every=9", "-servers=2")...))
}

func TestCriteoAccuracy(t *testing.T) {
	data := filepath.Join(testenv.Need(t, "CKPT_TEST_DATA"), "criteo", "criteo_10k.tsv")
	for _, flags := range [][]string{{"-servers=2", "-trainers=2"}, {"-cache=host", "-trainers=2"}} {
		r := unbroken(t, append(flags, "-data", data)...)
		t.Logf("%v: AUC %.4f", flags, r.AUC)
		require.EqualValues(t, 125, r.Step)
		require.GreaterOrEqual(t, r.AUC, 0.70)
	}
}

func TestBadFlags(t *testing.T) {
	for want, arg := range map[string]string{"at least 1": "-every=0", "want host or cuda": "-cache=tpu", "too few": "-rows=3", "no such file": "-data=missing"} {
		p := start(t, nil, "-root", t.TempDir(), arg)
		<-p.exited
		require.Error(t, p.err)
		require.Contains(t, p.stderr.String(), want)
	}
}

func TestADeviceThatTheDenseStageCannotUseIsRefused(t *testing.T) {
	_, err := placeOf(role.Role{Kind: role.HeterTrainer, Servers: []string{"127.0.0.1:7070"}, Pipeline: role.Pipeline{Device: "gpu:0"}})
	require.ErrorContains(t, err, "HETER_DEVICE_TYPE asks for gpu:0")
}
