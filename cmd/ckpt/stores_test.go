package main

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

func TestCommandsOnEveryStore(t *testing.T) {
	scripts, err := filepath.Glob("testdata/stores/*.txtar")
	require.NoError(t, err)
	for _, script := range scripts { // each has roots of its own
		testenv.AllRoots(t, func(t *testing.T, root string) {
			params := scriptParams("", root)
			params.Files = []string{script}
			testscript.Run(t, params)
		})
	}
}

func TestControlCharactersPrintAsText(t *testing.T) {
	const hostile = "a\x1b[2J\r\u202e\x9b"
	dir, root := t.TempDir(), filepath.Join(t.TempDir(), "root")
	require.NoError(t, os.WriteFile(filepath.Join(dir, "a\x1b[2J"), nil, 0o666))
	for _, args := range [][]string{
		{"commit", root, dir, "--label", "k=" + hostile[:len(hostile)-1], "--metric", hostile[:len(hostile)-1] + "=1"},
		{"ls", root}, {"show", root}, {"ls", root + hostile},
	} {
		var out bytes.Buffer
		(&app{stdout: &out, stderr: &out, openFS: fsurl.Open}).execute(t.Context(), args)
		require.Regexp(t, `^[ -~µ\n]+$`, out.String())
		if args[0] != "commit" {
			require.Contains(t, out.String(), `a\x1b[2J\r\u202e`)
		}
	}
}

func TestInterruptLeavesTheStoreClean(t *testing.T) {
	dir, root := t.TempDir(), t.TempDir()
	sparse := filepath.Join(dir, "sparse")
	require.NoError(t, os.WriteFile(sparse, nil, 0o666))
	require.NoError(t, os.Truncate(sparse, 1<<40))
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "ckpt", "commit", root, dir, "--compress") // zeros take no room
	cmd.Stderr = &stderr
	require.NoError(t, cmd.Start())
	require.Eventually(t, func() bool {
		staged, _ := filepath.Glob(filepath.Join(root, ".ckpt", "stages", "*", "files", "*"))
		return len(staged) > 0
	}, time.Minute, time.Millisecond)
	require.NoError(t, cmd.Process.Signal(os.Interrupt))
	require.Error(t, cmd.Wait())
	require.Equal(t, "ckpt: interrupted\n", stderr.String())

	require.NoError(t, fs.Walk(t.Context(), fs.Local(root), ".", func(name string, entry fs.Entry) error {
		require.True(t, entry.IsDir || name == ".ckpt/claims/00000001/record.json" || name == ".ckpt/root/record.json", name)
		return nil
	}))
}
