package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

func TestOnlyPersistablesOutliveAStep(t *testing.T) {
	net, err := newNetwork()
	require.NoError(t, err)
	persistables := net.scope.Alive()
	require.Len(t, persistables, layers*2*3)
	for step := range int64(3) {
		_, err := net.train(generate(batchSize), step+1)
		require.NoError(t, err)
		require.Equal(t, persistables, net.scope.Alive())
	}
}

type job struct {
	program string
	steps   int64
	args    []string
}

func (j job) command(root string) *exec.Cmd {
	return exec.Command(j.program, append([]string{"-root", root, "-steps", fmt.Sprint(j.steps)}, j.args...)...)
}

func (j job) finish(t *testing.T, root string) (r result) {
	var stderr bytes.Buffer
	cmd := j.command(root)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, stderr.String())
	require.NotContains(t, stderr.String(), "damaged")
	require.NoError(t, json.Unmarshal(out, &r))
	return r
}

// killRepeatedly spreads SIGKILLs over the run. Each comes a random time after some
// step has been saved, so they land in training, writing and pruning alike.
func (j job) killRepeatedly(t *testing.T, root string, kills int64) {
	fsys, closeFS, err := fsurl.Open(t.Context(), root)
	require.NoError(t, err)
	defer func() { require.NoError(t, closeFS()) }()
	savedStep := func() int64 {
		infos, err := checkpoint.Store{FS: fsys}.List(t.Context())
		require.NoError(t, err)
		if len(infos) == 0 {
			return 0
		}
		return infos[len(infos)-1].Status.Step
	}
	rng := rand.New(rand.NewPCG(1, 1))
	for kill := range kills {
		cmd := j.command(root)
		require.NoError(t, cmd.Start())
		t.Cleanup(func() { _ = cmd.Process.Kill() })
		deadline := time.Now().Add(2 * time.Minute)
		for savedStep() < (kill+1)*j.steps/(kills+2) {
			require.True(t, time.Now().Before(deadline), "no progress")
			time.Sleep(20 * time.Millisecond)
		}
		time.Sleep(time.Duration(rng.Int64N(int64(60 * time.Millisecond))))
		require.NoError(t, cmd.Process.Kill())
		_ = cmd.Wait()
	}
}

func TestKilledRunEndsWithTheSameBits(t *testing.T) {
	j := job{testenv.Build(t, "."), 150, []string{"-every", "5"}} // crosses an epoch
	want := j.finish(t, t.TempDir())
	require.Zero(t, want.ResumedFrom)
	require.Greater(t, want.Accuracy, 0.5)
	testenv.Roots(t, func(t *testing.T, root string) {
		j.killRepeatedly(t, root, 5)
		got := j.finish(t, root)
		require.Positive(t, got.ResumedFrom)
		require.Equal(t, want.Digest, got.Digest)
	})
}

func TestFashionMNIST(t *testing.T) {
	data := testenv.Need(t, "CKPT_TEST_FASHION")
	j := job{testenv.Build(t, "."), 2 * 60_000 / batchSize, []string{"-data", data}}
	want := j.finish(t, t.TempDir())
	require.GreaterOrEqual(t, want.Accuracy, 0.83)

	root := t.TempDir()
	j.args = append(j.args, "-every", "10")
	j.killRepeatedly(t, root, 20)
	got := j.finish(t, root)
	require.Positive(t, got.ResumedFrom)
	require.Equal(t, want.Digest, got.Digest)
	t.Logf("accuracy %.4f, last resumed from step %d", got.Accuracy, got.ResumedFrom)
}
