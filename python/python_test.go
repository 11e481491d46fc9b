// Package python builds and installs the Python package, and runs its tests as part of go test.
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

// The tests run against the release script's wheel, so they also check the packaging.
func TestWheel(t *testing.T) {
	python := testenv.Need(t, "CKPT_TEST_PYTHON")
	checkout := t.TempDir()
	run(t, nil, "git", "clone", "--quiet", commitWorkingTree(t), checkout)
	run(t, []string{"PYTHON=" + python, "GOFLAGS=" + os.Getenv("GOFLAGS") + " -tags=ckpt_slim"}, filepath.Join(checkout, "scripts/release.sh"), "1.2.3", runtime.GOOS+"/"+runtime.GOARCH)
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
	for _, folder := range []string{"tests", "tests/plugins"} {
		t.Run(folder, func(t *testing.T) {
			t.Parallel()
			env := []string{"PATH=" + filepath.Join(venv, "bin") + ":" + os.Getenv("PATH")}
			out := run(t, env, venvPython, "-m", "pytest", "-q", "-rs", "--tb=short", "-p", "no:cacheprovider", folder)
			if os.Getenv("CKPT_TEST_ALL") != "" {
				require.NotContains(t, out, "SKIPPED")
			}
		})
	}
}

func TestInstallFromGitBuildsTheBinary(t *testing.T) {
	python := testenv.Need(t, "CKPT_TEST_PYTHON")
	site, url := t.TempDir(), "git+file://"+commitWorkingTree(t)+"#subdirectory=python"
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

// commitWorkingTree returns a new repository that holds the checkout as it is now.
func commitWorkingTree(t *testing.T) string {
	repository := t.TempDir()
	run(t, nil, "git", "init", "--quiet", "--bare", repository)
	env := []string{"GIT_DIR=" + repository, "GIT_WORK_TREE=.", "GIT_CONFIG_GLOBAL=" + os.DevNull}
	run(t, env, "git", "-C", "..", "add", "--all")
	run(t, env, "git", "-C", "..", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--quiet", "--message=test")
	return repository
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
	examples := []string{"lightning", "transformers", "dcp"}
	require.Len(t, fragments, len(examples))
	for i, name := range examples {
		example, err := os.ReadFile(filepath.Join("../examples", name, "train.py"))
		require.NoError(t, err)
		for line := range strings.Lines(fragments[i]) {
			require.Contains(t, string(example), line[1:], name)
		}
	}
}
