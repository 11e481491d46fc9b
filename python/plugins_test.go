package python

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/testing/testenv"
)

func TestPlugins(t *testing.T) {
	python := testenv.Need(t, "CKPT_TEST_PYTHON")
	source, err := filepath.Abs("src")
	require.NoError(t, err)
	t.Setenv("PYTHONPATH", source)
	t.Setenv("PYTHONDONTWRITEBYTECODE", "1")
	t.Setenv("HF_HUB_DISABLE_TELEMETRY", "1")
	t.Setenv("CKPT_BIN", testenv.Build(t, "../cmd/ckpt"))
	pytest := func(t *testing.T, selection string) {
		out, err := exec.Command(python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", selection, "tests/plugins").CombinedOutput()
		require.NoError(t, err, "%s", out)
		require.NotContains(t, string(out), "skipped")
	}

	t.Run("local", func(t *testing.T) { pytest(t, "not on_s3") })
	t.Run("s3", func(t *testing.T) {
		t.Setenv("CKPT_TEST_S3_ROOT", testenv.Remote(t, "CKPT_TEST_S3"))
		pytest(t, "on_s3")
	})
}
