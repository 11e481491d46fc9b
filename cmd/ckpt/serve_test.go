package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/serve"
	"github.com/ckpt/ckpt/ps/client"
)

// startServer runs ckpt serve until it is ready, and connects to its dense table.
func startServer(t *testing.T, config string) (*exec.Cmd, *client.Client, *client.Dense) {
	cmd := exec.CommandContext(t.Context(), "ckpt", "serve", "--json", "--config", config, "--listen", "127.0.0.1:0")
	cmd.Env, cmd.Stderr = []string{"GORACE=atexit_sleep_ms=0"}, t.Output()
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	var ready serve.Ready
	require.NoError(t, json.NewDecoder(stdout).Decode(&ready))

	c, err := client.Dial(t.Context(), []string{ready.Address}, client.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	dense, err := c.Dense("w")
	require.NoError(t, err)
	return cmd, c, dense
}

func TestServeSavesOnSIGTERMAndRestores(t *testing.T) {
	dir := t.TempDir()
	config := filepath.Join(dir, "serve.json")
	text, err := json.Marshal(map[string]any{
		"root":  filepath.Join(dir, "root"),
		"dense": map[string]any{"w": map[string]any{"size": 2, "initializer": "fill_constant&1.0", "learning_rate": 1}},
	})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(config, text, 0o600))

	for _, run := range []struct {
		starts float32
		signal os.Signal // nil: the client stops it
	}{
		{1, syscall.SIGTERM},
		{0, syscall.SIGKILL},
		{0, nil},
		{-1, syscall.SIGINT},
	} {
		cmd, c, dense := startServer(t, config)
		weights := make([]float32, 2)
		require.NoError(t, dense.Pull(t.Context(), weights))
		require.Equal(t, []float32{run.starts, run.starts}, weights)
		require.NoError(t, dense.Push(t.Context(), []float32{1, 1}))
		if run.signal == nil {
			require.NoError(t, c.Stop(t.Context()))
		} else {
			require.NoError(t, cmd.Process.Signal(run.signal))
		}
		err := cmd.Wait()
		require.Equal(t, run.signal == syscall.SIGKILL, err != nil, "%v: %v", run.signal, err)
	}
}
