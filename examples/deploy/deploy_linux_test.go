// Package deploy runs the files of this folder on the real schedulers, as far as one machine can.
package deploy

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// setUp puts ckpt and torchrun on PATH. It returns the trainer, and flags that keep its epochs short.
func setUp(t *testing.T) (script string, flags []string) {
	data := testenv.Need(t, "CKPT_TEST_FASHION")
	testenv.Need(t, "CKPT_TEST_PYTHON")
	top := testenv.Checkout(t)
	testenv.UsePython(t, top, testenv.Build(t, "../../cmd/ckpt"))
	t.Setenv("TMPDIR", t.TempDir())
	return filepath.Join(top, "examples/pytorch/fashion.py"), []string{"--data", data, "--examples=4000"}
}

// A process ends with its test, which shows its output after a failure.
type process struct {
	*exec.Cmd
	log string
}

func start(t *testing.T, cmd *exec.Cmd) *process {
	cmd.Dir = t.TempDir()
	p := &process{cmd, filepath.Join(cmd.Dir, "log")}
	log, err := os.Create(p.log)
	require.NoError(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		if output := read(p.log); t.Failed() {
			t.Logf("%s:\n%s", cmd, output[max(0, len(output)-3000):])
		}
	})
	return p
}

func read(path string) string {
	text, _ := os.ReadFile(path)
	return string(text)
}

// await polls on the test's own thread, which may be the only one inside a namespace.
func await(t *testing.T, what string, ready func() bool) {
	t.Helper()
	for deadline := time.Now().Add(5 * time.Minute); !ready(); time.Sleep(200 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "waiting for %s", what)
	}
}

// ask decodes what a ckpt command says of a root. An empty root leaves the answer as it is.
func ask(verb, root string, answer any) {
	out, _ := exec.Command("ckpt", verb, root, "--json").Output()
	_ = json.Unmarshal(out, answer)
}

func newestStep(root string) int {
	var checkpoints []struct{ Step int }
	ask("ls", root, &checkpoints)
	if len(checkpoints) == 0 {
		return 0
	}
	return checkpoints[len(checkpoints)-1].Step
}

// requireStopSaved checks that the newest start began at a step, and has saved every step that it
// finished. It returns the last of those.
func requireStopSaved(t *testing.T, root string, from int) int {
	t.Helper()
	type life struct {
		From   int `json:"from_step"`
		To     int `json:"to_step"`
		Ending string
	}
	var report struct{ History []life }
	ask("report", root, &report)
	require.NotEmpty(t, report.History)
	saved := newestStep(root)
	require.Equal(t, life{from, saved, "stopped"}, report.History[len(report.History)-1])
	return saved
}
