package compat

import (
	"net/url"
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

func TestEveryStoreOfAReleaseOpensWhole(t *testing.T) {
	testenv.Need(t, "CKPT_TEST_LONG")
	today := testenv.Build(t, "./testdata/everystore")
	testenv.EachRelease(t, func(t *testing.T, old string) {
		require.NoError(t, os.CopyFS(filepath.Join(old, "everystore"), os.DirFS("testdata/everystore")))
		writer := filepath.Join(build(t, old, "./everystore"), "everystore")
		testenv.Roots(t, func(t *testing.T, root string) {
			readWith := func(reader, name string) string {
				base, err := url.Parse(root)
				require.NoError(t, err)
				dir, below := t.TempDir(), base.JoinPath(name).String()
				run(t, dir, writer, "write", below)
				return run(t, dir, reader, "read", below)
			}
			want := readWith(writer, "then")
			require.Contains(t, want, "cache 2 cached 2")
			require.Equal(t, want, readWith(today, "now"))
		})
	})
}
