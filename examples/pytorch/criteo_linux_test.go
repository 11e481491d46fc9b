package pytorch

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/ps/client"
)

// serve runs a parameter server until it is ready, and returns its address.
func serve(t testing.TB, args ...string) (kill func(), address string) {
	cmd := exec.CommandContext(t.Context(), os.Getenv("CKPT_BIN"), append([]string{"serve", "--json"}, args...)...)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	kill = func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}
	t.Cleanup(kill)
	var ready struct{ Address string }
	require.NoError(t, json.NewDecoder(stdout).Decode(&ready))
	return kill, ready.Address
}

func TestCriteoEndsWithTheSameBitsAfterKills(t *testing.T) {
	data := filepath.Join(testenv.Need(t, "CKPT_TEST_DATA"), "criteo/criteo_10k.tsv")
	here := setUp(t)
	script := filepath.Join(here, "criteo.py")
	testenv.LoopbackOnly(t) // which also frees the example's own ports
	root, killServer := t.TempDir(), make([]func(), 2)
	restartServer := func(rank int) {
		if killServer[rank] != nil {
			killServer[rank]()
		}
		killServer[rank], _ = serve(t, "--config", filepath.Join(here, "criteo.yaml"), "--root", root, fmt.Sprint("--rank=", rank))
	}
	start := func(saveEvery int) *process {
		root = t.TempDir()
		restartServer(0)
		restartServer(1)
		return torchrun(t, script, "--data", data, fmt.Sprint("--save-every=", saveEvery))
	}
	want := start(1000).result(t)
	t.Log("AUC", want.AUC)
	require.GreaterOrEqual(t, want.AUC, 0.70)

	random, run, saved := newRandom(t), start(5), 0
	for _, victim := range random.Perm(3) { // each server, and a trainer
		waitForProgress(t, random, root, saved)
		if victim < len(killServer) {
			restartServer(victim)
		} else {
			workers := run.workers(t, script)
			require.Len(t, workers, 2)
			require.NoError(t, syscall.Kill(workers[random.IntN(2)], syscall.SIGKILL))
		}
		saved = newestStep(root)
	}
	requireResumedExactly(t, want, run.result(t), saved)
}

func TestDocsFragmentForServersRuns(t *testing.T) {
	setUp(t)
	testenv.EachManual(t, func(t *testing.T, top string) {
		guide := filepath.Join(top, testenv.ServerGuide)
		if _, err := os.Stat(guide); err != nil && top != testenv.Checkout(t) {
			return // the first release had no Python client
		}
		config, program := testenv.Snippets(t, guide, "yaml")[0], testenv.Snippets(t, guide, "python")[0]
		root, file := t.TempDir(), filepath.Join(t.TempDir(), "serve.yaml")
		require.NoError(t, os.WriteFile(file, []byte(config), 0o666))
		_, address := serve(t, "--config", file, "--root", root, "--listen", "127.0.0.1:0")
		p := newPython(t, nil, "-c", strings.ReplaceAll(program, "127.0.0.1:7070", address))
		require.NoError(t, p.Start())
		p.output(t)
		require.Equal(t, 1000, newestStep(root))
	})
}

// BenchmarkPull compares Python's pulls of uniform keys with the Go client's, from one server
// in a process of its own. The two take turns, so both see the same load.
func BenchmarkPull(b *testing.B) {
	const rows, width, turns, keysPerTurn = 1_000_000, 19, 15, 1 << 18
	here, ctx := setUp(b), b.Context()
	config := filepath.Join(b.TempDir(), "serve.yaml")
	require.NoError(b, os.WriteFile(config, []byte("sparse: {embeddings: {dim: 16}}"), 0o666))
	_, address := serve(b, "--config", config, "--root", b.TempDir(), "--listen", "127.0.0.1:0")
	c, err := client.Dial(ctx, []string{address}, client.Options{})
	require.NoError(b, err)
	defer c.Close()
	table, err := c.Sparse("embeddings")
	require.NoError(b, err)
	keys := make([]uint64, rows)
	for i := range keys {
		keys[i] = uint64(i)
	}
	require.NoError(b, table.Set(ctx, keys, slices.Repeat([]float32{1}, rows*width)))

	for _, batch := range []int{512, 4096, 32768} {
		b.Run(fmt.Sprint(batch, "keys"), func(b *testing.B) {
			python := exec.CommandContext(b.Context(), os.Getenv("CKPT_TEST_PYTHON"), filepath.Join(here, "testdata/pulls.py"),
				address, fmt.Sprint(rows), fmt.Sprint(batch), fmt.Sprint(keysPerTurn/batch))
			python.Stderr = os.Stderr
			stdin, err := python.StdinPipe()
			require.NoError(b, err)
			stdout, err := python.StdoutPipe()
			require.NoError(b, err)
			require.NoError(b, python.Start())

			var race testenv.Race
			keys, values := keys[:keysPerTurn], make([]float32, batch*width)
			for b.Loop() {
				for range turns {
					for i := range keys {
						keys[i] = rand.Uint64N(rows)
					}
					start := time.Now()
					for some := range slices.Chunk(keys, batch) {
						require.NoError(b, table.Pull(ctx, some, values))
					}
					inGo := time.Since(start)

					var seconds float64
					fmt.Fprintln(stdin)
					_, err := fmt.Fscanln(stdout, &seconds)
					require.NoError(b, err)
					race.Add(time.Duration(seconds*float64(time.Second)), inGo)
				}
			}
			require.NoError(b, stdin.Close())
			require.NoError(b, python.Wait())
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(race.Rate(keysPerTurn), "Mkeys/s")
			b.ReportMetric(race.Ratio(), "x-go")
		})
	}
}
