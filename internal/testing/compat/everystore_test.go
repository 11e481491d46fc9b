package compat

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

const (
	module       = "github.com/ckpt/ckpt"
	firstRelease = "d196374"
	checkout     = "../../.."
)

func run(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), program, args...)
	var stderr strings.Builder
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%s %q\n%s%s", program, args, out, &stderr)
	return string(out)
}

// checkOutFirstRelease needs the repository's history.
func checkOutFirstRelease(t *testing.T) (dir string) {
	testenv.Need(t, "CKPT_TEST_LONG")
	dir = t.TempDir()
	run(t, checkout, "sh", "-c", `git archive "$0" | tar -x -C "$1"`, firstRelease, dir)
	return dir
}

// buildWithToday builds a main package from outside the checkout against today's library.
func buildWithToday(t *testing.T, source string) (program string) {
	module := t.TempDir()
	require.NoError(t, os.CopyFS(module, os.DirFS(source)))
	today, err := filepath.Abs(checkout)
	require.NoError(t, err)
	run(t, module, "cp", filepath.Join(today, "go.mod"), filepath.Join(today, "go.sum"), ".")
	run(t, module, "go", "mod", "edit", "-module=program", "-require="+module+"@v0.0.0", "-replace="+module+"="+today)
	run(t, module, "go", "build", "-tags=ckpt_slim", "-ldflags=-s -w", "-o", "program")
	return filepath.Join(module, "program")
}

func TestFirstReleasesExamplesRunOnTodaysLibrary(t *testing.T) {
	old := checkOutFirstRelease(t)
	for name, args := range map[string][]string{"mlp": {"-steps=20"}, "ctr": {"-rows=500", "-hidden=8", "-servers=2", "-cache=host"}} {
		require.Contains(t, run(t, t.TempDir(), buildWithToday(t, filepath.Join(old, "examples", name)), args...), "digest", name)
	}
}

func TestEveryStoreOfTheFirstReleaseOpensWhole(t *testing.T) {
	old := checkOutFirstRelease(t)
	require.NoError(t, os.CopyFS(filepath.Join(old, "everystore"), os.DirFS("testdata/everystore")))
	run(t, old, "go", "build", "-ldflags=-s -w", "-o", "writer", "./everystore")
	writer := filepath.Join(old, "writer")
	readWith := func(reader string) string {
		dir := t.TempDir()
		run(t, dir, writer, "write")
		return run(t, dir, reader, "read")
	}
	want := readWith(writer)
	require.Contains(t, want, "cache 2 cached 2")
	require.Equal(t, want, readWith(buildWithToday(t, "testdata/everystore")))
}
