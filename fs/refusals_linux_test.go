package fs_test

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
)

func TestLocalRefusalsAreNotAbsence(t *testing.T) {
	root := t.TempDir()
	fstest.TestRefusals(t, fs.Local(root), func(t *testing.T, _ string) fs.FS {
		dir := filepath.Join(root, "dir")
		require.NoError(t, os.Chmod(dir, 0))
		t.Cleanup(func() { require.NoError(t, os.Chmod(dir, 0o755)) })
		if os.Geteuid() == 0 { // root is refused nothing, so this thread acts as nobody
			runtime.LockOSThread()
			require.NoError(t, unix.Setfsuid(65534))
			t.Cleanup(func() { require.NoError(t, unix.Setfsuid(0)) })
		}
		return fs.Local(root)
	})
}
