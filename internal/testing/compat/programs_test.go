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
	const library = "github.com/ckpt/ckpt"
	run(t, module, "cp", filepath.Join(today, "go.mod"), filepath.Join(today, "go.sum"), ".")
	run(t, module, "go", "mod", "edit", "-module=program", "-require="+library+"@v0.0.0", "-replace="+library+"="+today)
	run(t, module, "go", "build", "-tags=ckpt_slim", "-ldflags=-s -w", "-o", "program")
	return filepath.Join(module, "program")
}

func TestFirstReleasesExamplesRunOnTodaysLibrary(t *testing.T) {
	old := checkOutFirstRelease(t)
	for name, args := range map[string][]string{"mlp": {"-steps=20"}, "ctr": {"-rows=500", "-hidden=8", "-servers=2", "-cache=host"}} {
		require.Contains(t, run(t, t.TempDir(), buildWithToday(t, filepath.Join(old, "examples", name)), args...), "digest", name)
	}
}

func TestFirstReleasesPythonTestsPassOnTodaysPackage(t *testing.T) {
	old, python := checkOutFirstRelease(t), testenv.Need(t, "CKPT_TEST_PYTHON")
	source, err := filepath.Abs(filepath.Join(checkout, "python/src"))
	require.NoError(t, err)
	t.Setenv("PYTHONPATH", source)
	t.Setenv("PYTHONDONTWRITEBYTECODE", "1")
	t.Setenv("CKPT_BIN", testenv.Build(t, checkout+"/cmd/ckpt"))
	require.Regexp(t, `\b14 passed`, run(t, filepath.Join(old, "python/tests"), python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_store.py"))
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
