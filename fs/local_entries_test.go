package fs

import (
	"io"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestFolderSyncIsSharedOnlyIfItCoversTheFile(t *testing.T) {
	for name, c := range map[string]struct {
		meanwhile func(*LocalFS) error
		failure   error // of folder syncs meanwhile
		ownSyncs  int
	}{
		"a neighbour":    {func(l *LocalFS) error { return Touch(t.Context(), l, "a/other") }, nil, 0},
		"a failed sync":  {func(l *LocalFS) error { return Touch(t.Context(), l, "a/other") }, syscall.EIO, 1},
		"another folder": {func(l *LocalFS) error { return Touch(t.Context(), l, "b/other") }, nil, 1},
	} {
		local := Local(t.TempDir())
		require.NoError(t, Touch(t.Context(), local, "a/before"))
		var folderSyncs int
		failure := c.failure
		local.sync = func(file *os.File) error {
			if info, _ := file.Stat(); !info.IsDir() {
				return nil
			}
			folderSyncs++
			return failure
		}
		require.NoError(t, local.Create(t.Context(), "a/f", 0, func(io.Writer) error {
			require.ErrorIs(t, c.meanwhile(local), c.failure, name)
			folderSyncs, failure = 0, nil
			return nil
		}), name)
		require.Equal(t, c.ownSyncs, folderSyncs, name)
	}
}

func TestFolderSyncDoesNotCoverAFileMadeDuringIt(t *testing.T) {
	var entries newEntries
	var late *newEntry
	require.NoError(t, entries.makeDurable(entries.add("a"), func(dir string) error {
		late = entries.add(dir)
		return nil
	}))
	require.ErrorIs(t, entries.makeDurable(late, func(string) error { return syscall.EIO }), syscall.EIO)
}
