package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Module is this project's import path.
const Module = "github.com/ckpt/ckpt"

// releases are the commits whose documented programs must keep working, oldest first.
var releases = []string{
	"d196374",
	"0860677",
}

// Checkout returns the top of the repository.
func Checkout(t testing.TB) string {
	goMod, err := exec.Command("go", "env", "GOMOD").Output()
	require.NoError(t, err)
	return filepath.Dir(string(goMod))
}

// ExtractCommit returns a new folder with the files of a commit.
func ExtractCommit(t testing.TB, commit string) (dir string) {
	Need(t, "CKPT_TEST_RELEASES")
	dir = t.TempDir()
	out, err := exec.Command("sh", "-c", `git -C "$0" archive "$1" | tar -x -C "$2"`, Checkout(t), commit, dir).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return dir
}

// EachRelease runs test on the files of each release. All but the newest are long tests.
func EachRelease(t *testing.T, test func(t *testing.T, top string)) {
	for i, commit := range releases {
		t.Run(commit, func(t *testing.T) {
			if i < len(releases)-1 {
				Need(t, "CKPT_TEST_LONG")
			}
			test(t, ExtractCommit(t, commit))
		})
	}
}

// EachManual is EachRelease, and first runs test on the checkout.
func EachManual(t *testing.T, test func(t *testing.T, top string)) {
	t.Run("today", func(t *testing.T) { test(t, Checkout(t)) })
	EachRelease(t, test)
}

// WriteModule makes dir a user's module, named trainer, that imports the checkout. It takes
// over the checkout's requirements, so that nothing needs to be downloaded.
func WriteModule(t testing.TB, dir string) {
	checkout := Checkout(t)
	for _, name := range []string{"go.mod", "go.sum"} {
		text, err := os.ReadFile(filepath.Join(checkout, name))
		require.NoError(t, err)
		if name == "go.mod" {
			text = fmt.Appendf(nil, "%s\nrequire %s v0.0.0\nreplace %[2]s => %q\n", strings.Replace(string(text), Module, "trainer", 1), Module, checkout)
		}
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), text, 0o666))
	}
}
