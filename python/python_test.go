// Package python tests the packaging of the Python package. scripts/pytest.sh runs its other tests.
package python

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

func TestWheel(t *testing.T) {
	python := testenv.Need(t, "CKPT_TEST_PYTHON")
	checkout := cloneWorkingTree(t)
	markLongRunPassed(t, checkout)
	run(t, []string{"PYTHON=" + python, "TAGS=ckpt_slim"}, filepath.Join(checkout, "scripts/release.sh"), "1.2.3", runtime.GOOS+"/"+runtime.GOARCH)
	wheels, err := filepath.Glob(filepath.Join(checkout, "dist/ckpt-1.2.3-py3-none-*.whl"))
	require.NoError(t, err)
	require.Len(t, wheels, 1)

	venv := t.TempDir()
	run(t, nil, python, "-m", "venv", "--without-pip", venv)
	venvPython := filepath.Join(venv, "bin/python")
	run(t, nil, python, "-m", "pip", "--python", venvPython, "install", wheels[0])
	const printSite = "import sysconfig; print(sysconfig.get_path('purelib'))"
	site := run(t, nil, venvPython, "-c", printSite)
	require.FileExists(t, filepath.Join(site, "ckpt/py.typed"))

	// So far the environment has no other package, and its PATH has no Go.
	withoutGo := []string{"PATH=" + filepath.Join(venv, "bin")}
	require.Contains(t, run(t, withoutGo, "/bin/sh", "-c", "ckpt --version"), "1.2.3")
	requireSavesAndLoads(t, withoutGo, venvPython)

	frameworks := run(t, nil, python, "-c", printSite)
	require.NoError(t, os.WriteFile(filepath.Join(site, "frameworks.pth"), []byte(frameworks), 0o666))
	t.Run("example without Go", func(t *testing.T) {
		data, root := testenv.Need(t, "CKPT_TEST_FASHION"), t.TempDir()
		run(t, withoutGo, venvPython, "../examples/pytorch/fashion.py", "--data", data, "--root", root, "--steps=20")
		require.Contains(t, run(t, withoutGo, "/bin/sh", "-c", `ckpt verify "$0"`, root), "ok")
	})
}

func TestAReleaseNeedsTheLongRunOfItsCommit(t *testing.T) {
	testenv.Need(t, "CKPT_TEST_RELEASES")
	checkout := cloneWorkingTree(t)
	requireRefused := func(why string) {
		out, err := exec.Command(filepath.Join(checkout, "scripts/release.sh"), "1.2.3").CombinedOutput()
		require.Error(t, err)
		require.Contains(t, string(out), why)
	}
	markLongRunPassed(t, checkout)
	require.NoError(t, os.Remove(filepath.Join(checkout, "README.md")))
	requireRefused("not committed")
	run(t, committer, "git", "-C", checkout, "commit", "--quiet", "--all", "--message=later")
	requireRefused("has not passed")
}

func markLongRunPassed(t *testing.T, checkout string) {
	run(t, nil, "git", "-C", checkout, "update-ref", "refs/ci/long/"+run(t, nil, "git", "-C", checkout, "rev-parse", "HEAD"), "HEAD")
}

func TestInstallFromGitBuildsTheBinary(t *testing.T) {
	python := testenv.Need(t, "CKPT_TEST_PYTHON")
	testenv.Need(t, "CKPT_TEST_LONG")
	site, url := t.TempDir(), "git+file://"+cloneWorkingTree(t)+"#subdirectory=python"
	run(t, nil, python, "-m", "pip", "install", "--no-build-isolation", "--target", site, url)
	requireSavesAndLoads(t, []string{"PYTHONPATH=" + site, "PATH="}, python)
}

func requireSavesAndLoads(t *testing.T, env []string, python string) {
	const script = `
import ckpt, sys
with ckpt.Saver(sys.argv[1]) as saver:
    saver.save({"word": "kept"}, step=1)
state = {"word": ""}
ckpt.Reader(sys.argv[1]).load(state)
print(state["word"])`
	require.Equal(t, "kept", run(t, env, python, "-c", script, t.TempDir()))
}

var committer = []string{"GIT_CONFIG_GLOBAL=" + os.DevNull, "GIT_AUTHOR_NAME=test", "GIT_COMMITTER_NAME=test", "EMAIL=test@example.com"}

// cloneWorkingTree returns a new checkout whose one commit holds this one as it is now.
func cloneWorkingTree(t *testing.T) (checkout string) {
	repository, checkout := t.TempDir(), t.TempDir()
	run(t, nil, "git", "init", "--quiet", "--bare", repository)
	env := append([]string{"GIT_DIR=" + repository, "GIT_WORK_TREE=."}, committer...)
	run(t, env, "git", "-C", "..", "add", "--all")
	run(t, env, "git", "-C", "..", "commit", "--quiet", "--message=test")
	run(t, nil, "git", "clone", "--quiet", repository, checkout)
	return checkout
}

// run returns what a program prints. It can reach no package index, and no ckpt that
// the caller's variables name.
func run(t *testing.T, env []string, program string, args ...string) string {
	t.Helper()
	inherited := slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "CKPT_BIN=") || strings.HasPrefix(variable, "PYTHONPATH=")
	})
	offline := []string{"PIP_NO_INDEX=1", "PIP_DISABLE_PIP_VERSION_CHECK=1", "PYTHONDONTWRITEBYTECODE=1"}
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Env = slices.Concat(inherited, offline, env)
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s %q\n%s", program, args, out)
	return strings.TrimSpace(string(out))
}

// The guide's fragments cannot run alone, so each must be lines of the example that the tests run.
func TestGuideQuotesTheExamples(t *testing.T) {
	fragments := testenv.Snippets(t, "../docs/guides/frameworks.md", "diff")
	examples := []string{"lightning", "transformers", "accelerate", "dcp"}
	require.Len(t, fragments, len(examples))
	for i, name := range examples {
		example, err := os.ReadFile(filepath.Join("../examples", name, "train.py"))
		require.NoError(t, err)
		for line := range strings.Lines(fragments[i]) {
			require.Contains(t, string(example), line[1:], name)
		}
	}
}
