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

func run(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), program, args...)
	var stderr strings.Builder
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%s %q\n%s%s", program, args, out, &stderr)
	return string(out)
}

// build compiles a main package of the module in top, and returns the folder that holds the program.
func build(t *testing.T, top, pkg string) (bin string) {
	bin = t.TempDir()
	run(t, top, "go", "build", "-tags=ckpt_slim", "-ldflags=-s -w", "-o", bin, pkg)
	return bin
}

func TestEveryStoreOfTheFirstReleaseOpensWhole(t *testing.T) {
	testenv.Need(t, "CKPT_TEST_LONG")
	old := testenv.ExtractCommit(t, "d196374")
	require.NoError(t, os.CopyFS(filepath.Join(old, "everystore"), os.DirFS("testdata/everystore")))
	writer := filepath.Join(build(t, old, "./everystore"), "everystore")
	readWith := func(reader string) string {
		dir := t.TempDir()
		run(t, dir, writer, "write")
		return run(t, dir, reader, "read")
	}
	want := readWith(writer)
	require.Contains(t, want, "cache 2 cached 2")
	require.Equal(t, want, readWith(testenv.Build(t, "./testdata/everystore")))
}
