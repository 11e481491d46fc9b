// Package testenv gives tests the servers, data and programs they may need.
package testenv

import (
	"crypto/rand"
	"net/url"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// Need returns an environment variable. If it is unset the test is skipped. With
// CKPT_TEST_ALL set it fails instead, unless CKPT_TEST_EXCEPT lists the variable.
func Need(t testing.TB, variable string) string {
	t.Helper()
	value := os.Getenv(variable)
	isExcepted := slices.Contains(strings.Fields(os.Getenv("CKPT_TEST_EXCEPT")), variable)
	if value == "" && os.Getenv("CKPT_TEST_ALL") != "" && !isExcepted {
		t.Fatalf("%s is not set, and CKPT_TEST_ALL forbids skipping", variable)
	} else if value == "" {
		t.Skipf("set %s to run this test", variable)
	}
	return value
}

// Build compiles a main package and returns the program's path. The program is
// removed with t, so build in a parent test to share it among subtests. It lacks the
// drivers for GCS and Azure, which are slow to link.
func Build(t testing.TB, pkg string) string {
	t.Helper()
	name := path.Base(pkg)
	if name == "." {
		name = "main"
	}
	program := filepath.Join(t.TempDir(), name)
	// Unlike go build, go run caches the linked program. This has it copied instead of run.
	out, err := exec.Command("go", "run", "-tags=ckpt_slim,ckpt_remote", "-exec=cp", pkg, program).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return program
}

// UsePython puts the tests' Python on PATH until t ends, with the package of the repository
// in top and a ckpt command.
func UsePython(t testing.TB, top, ckpt string) {
	python := Need(t, "CKPT_TEST_PYTHON")
	t.Setenv("PATH", filepath.Dir(ckpt)+":"+filepath.Dir(python)+":"+os.Getenv("PATH"))
	t.Setenv("CKPT_BIN", ckpt)
	t.Setenv("PYTHONPATH", filepath.Join(top, "python/src"))
	t.Setenv("OMP_NUM_THREADS", "1")
	t.Setenv("GLOO_SOCKET_IFNAME", "lo")
	t.Setenv("HF_HUB_OFFLINE", "1")
	t.Setenv("HF_HUB_DISABLE_TELEMETRY", "1")
}

// MemoryDir is t.TempDir, but in memory on systems that have /dev/shm. It is for
// simulations, which make and sync thousands of files and test nothing of the disk.
func MemoryDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("/dev/shm", "ckpt-test-")
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	return dir
}

// Roots runs test with a fresh root on local disk, on HDFS and on S3.
func Roots(t *testing.T, test func(t *testing.T, root string)) {
	t.Run("local", func(t *testing.T) { test(t, filepath.Join(t.TempDir(), "root")) })
	t.Run("hdfs", func(t *testing.T) { test(t, Remote(t, "CKPT_TEST_HDFS")) })
	t.Run("s3", func(t *testing.T) { test(t, Remote(t, "CKPT_TEST_S3")) })
}

// AllRoots is Roots, and GCS and Azure too.
func AllRoots(t *testing.T, test func(t *testing.T, root string)) {
	Roots(t, test)
	t.Run("gcs", func(t *testing.T) { test(t, Remote(t, "CKPT_TEST_GCS")) })
	t.Run("azure", func(t *testing.T) { test(t, Remote(t, "CKPT_TEST_AZURE")) })
}

// Remote returns a fresh root below the URL that an environment variable holds.
func Remote(t testing.TB, variable string) string {
	t.Helper()
	base, err := url.Parse(Need(t, variable))
	require.NoError(t, err)
	return base.JoinPath(rand.Text()).String()
}
