package fs_test

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
)

func TestLocalSharesAFolderWhoseParentIsNotSharedYet(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o022))
	root := t.TempDir()
	require.NoError(t, os.Chmod(root, os.ModeSetgid|0o775))
	require.NoError(t, os.Mkdir(filepath.Join(root, "parent"), 0o777)) // as a rival just has
	require.NoError(t, fs.Local(root).Mkdir(t.Context(), "parent/child"))
	info, err := os.Stat(filepath.Join(root, "parent", "child"))
	require.NoError(t, err)
	require.EqualValues(t, 0o775, info.Mode().Perm())
}
