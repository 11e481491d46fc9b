package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/serve"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/trainstatus"
)

func TestPSActsOnARunningJob(t *testing.T) {
	dir, ctx := t.TempDir(), t.Context()
	config, token := filepath.Join(dir, "serve.yaml"), filepath.Join(dir, "token")
	require.NoError(t, os.WriteFile(token, []byte("secret\r\n"), 0o600))
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, `
{root: %[1]s/root, exports: %[1]s/exports, token_file: %[1]s/token, listen: "127.0.0.1:0", trainers: 2, stuck_after: 10ms,
 sparse: {users: {dim: 1, decay_rate: 0.5, delete_threshold: 0.2}}, dense: {w: {size: 2}}}`, dir), 0o600))
	var log bytes.Buffer
	server := exec.CommandContext(ctx, "ckpt", "serve", "--json", "--config", config)
	server.Env, server.Stderr = []string{"GORACE=atexit_sleep_ms=0"}, &log
	stdout, err := server.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() })
	var ready serve.Ready
	require.NoError(t, json.NewDecoder(stdout).Decode(&ready))
	run := func(code int, args string) string {
		t.Helper()
		var out bytes.Buffer
		a := &app{stdout: &out, stderr: &out}
		got := a.execute(ctx, append(strings.Fields("ps "+args), "--servers", ready.Address, "--token-file", token))
		require.Equal(t, code, got, "%s", &out)
		return out.String()
	}
	t.Setenv("CKPT_REHEARSAL", t.TempDir())
	for _, write := range []string{"save", "shrink", "export"} {
		require.Contains(t, run(1, write), "a rehearsal writes to no real root")
	}
	require.Regexp(t, `state +idle\ncheckpoint +none`, run(0, "status"))

	c, err := client.Dial(ctx, []string{ready.Address}, client.Options{Trainer: 0, Token: "secret"})
	require.NoError(t, err)
	defer c.Close()
	users, err := c.Sparse("users")
	require.NoError(t, err)
	require.NoError(t, users.Push(ctx, []uint64{1, 2}, []float32{0, 1, 1, 0, 0, 0, 1, 0, 0, 0}))
	require.NoError(t, c.Report(ctx, trainstatus.Status{Step: 42}))

	require.Contains(t, run(0, "shrink --dry-run"), "users: would multiply the counts of 2 rows by 0.5")
	t.Setenv("CKPT_REHEARSAL", "")

	require.Equal(t, "users: deleted 1 of 2 rows\n", run(0, "shrink --day 2026-12-31"))
	require.Contains(t, run(0, "shrink --day 20261231"), "has been ended already")
	require.JSONEq(t, `[{"table": "users", "rows": 1, "shrunk": true, "deleted": 0}]`, run(0, "shrink --json"))
	require.Contains(t, run(2, "shrink --day 2026-02-30"), "YYYY-MM-DD")
	require.Contains(t, run(2, "shrink --table w"), `"w" is not among ["users"]`)
	require.Contains(t, run(0, "export"), "committed export 1")
	require.Contains(t, run(0, "export --delta"), "committed export 2")
	require.Equal(t, "committed checkpoint 1\n", run(0, "save"))

	go func() { _ = c.Barrier(ctx) }()
	require.Eventually(t, func() bool {
		status, _ := c.Status(ctx)
		return status.Waited > 10*time.Millisecond
	}, time.Minute, time.Millisecond)
	out := run(6, "status")
	for _, line := range []string{`waiting for +trainers \[1\]`, `checkpoint +1 \(step 42\)`, `users +1 +\d`, `0 +waiting +42`, `1 +absent`, "ckpt: the job is stuck"} {
		require.Regexp(t, line, out)
	}

	require.NoError(t, c.Stop(ctx))
	require.NoError(t, server.Wait())
	for _, message := range []string{"saved", "exported", `"day ended"`, "interrupted"} {
		require.Regexp(t, `(?m)^time=\d{4}-\S+ level=\w+ msg=`+message, log.String())
	}
	require.Contains(t, run(1, "status --timeout 10ms"), "server 0 is unreachable")
}

func TestTheFilesBudgetsHoldAndTheirRefusalsShow(t *testing.T) {
	dir, ctx := t.TempDir(), t.Context()
	config := filepath.Join(dir, "serve.yaml")
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, `
{root: %[1]s/root, listen: "127.0.0.1:0",
 sparse: {capped: {dim: 1, memory: 4KiB}, spilled: {dim: 1, memory: 4KiB, disk: %[1]s/rows}}}`, dir), 0o600))
	start := func(args ...string) (string, *client.Client) {
		server := exec.CommandContext(ctx, "ckpt", append(args, "--json", "--config", config)...)
		server.Env = []string{}
		stdout, err := server.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, server.Start())
		t.Cleanup(func() { _ = server.Wait() })
		var ready serve.Ready
		require.NoError(t, json.NewDecoder(stdout).Decode(&ready))
		c, err := client.Dial(ctx, []string{ready.Address}, client.Options{})
		require.NoError(t, err)
		t.Cleanup(func() { _ = c.Close() })
		return ready.Address, c
	}
	tableOf := func(c *client.Client, name string) *client.Sparse {
		table, err := c.Sparse(name)
		require.NoError(t, err)
		return table
	}
	copiesOnDisk := func() (count int) {
		files, err := filepath.Glob(filepath.Join(dir, "rows", "*", "rows"))
		require.NoError(t, err)
		for _, file := range files {
			if info, err := os.Stat(file); err == nil && info.Size() > 0 {
				count++
			}
		}
		return count
	}

	address, c := start("serve")
	keys := make([]uint64, 200)
	for i := range keys {
		keys[i] = uint64(i)
	}
	gradients := slices.Repeat([]float32{0, 1, 0, 0, 0}, len(keys))
	for range 3 {
		require.NoError(t, tableOf(c, "spilled").Push(ctx, keys, gradients))
		err := tableOf(c, "capped").Push(ctx, keys, gradients)
		require.ErrorIs(t, err, ps.ErrFull)
		require.ErrorContains(t, err, `table "capped": the table is full`)
	}
	require.Equal(t, 1, copiesOnDisk())

	status := func(args ...string) string {
		var out bytes.Buffer
		require.Zero(t, (&app{stdout: &out, stderr: &out}).execute(ctx, append(args, "--servers", address)), "%s", &out)
		return out.String()
	}
	require.Contains(t, status("ps", "status"), "capped has been full, and has refused 3 calls")
	require.NotContains(t, status("ps", "status"), "spilled has been full")
	var record jobRecord
	require.NoError(t, json.Unmarshal([]byte(status("ps", "status", "--json")), &record))
	require.Equal(t, []int64{3, 0}, []int64{record.Tables[0].Refused, record.Tables[1].Refused})

	_, err := c.SaveNow(ctx)
	require.NoError(t, err)
	_, replica := start("serve", "--follow")
	require.Equal(t, 2, copiesOnDisk())
	values := make([]float32, 4*len(keys))
	require.NoError(t, tableOf(replica, "spilled").Pull(ctx, keys, values))
	for row := range slices.Chunk(values, 4) {
		require.EqualValues(t, 3, row[0])
	}
}
