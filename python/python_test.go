// Package python runs the Python client's tests as part of go test.
package python

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// The tests run against the installed wheel, so they also check the packaging.
func TestWheel(t *testing.T) {
	interpreter := testenv.Need(t, "CKPT_TEST_PYTHON")
	t.Setenv("CKPT_BIN", testenv.Build(t, "../cmd/ckpt"))
	t.Setenv("PIP_NO_INDEX", "1")
	t.Setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
	t.Setenv("PYTHONDONTWRITEBYTECODE", "1")
	python := func(args ...string) string {
		out, err := exec.Command(interpreter, args...).CombinedOutput()
		require.NoError(t, err, "%s", out)
		return string(out)
	}

	source, wheels, site := t.TempDir(), t.TempDir(), t.TempDir()
	require.NoError(t, os.CopyFS(source, os.DirFS(".")))
	python("-m", "pip", "wheel", "--no-build-isolation", "--wheel-dir", wheels, source)
	python("-m", "pip", "install", "--find-links", wheels, "--target", site, "ckpt")
	require.FileExists(t, filepath.Join(site, "ckpt/py.typed"))

	t.Setenv("PYTHONPATH", site)
	require.Regexp(t, `[1-9]\d* passed`, python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests"))
}
