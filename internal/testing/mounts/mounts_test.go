package mounts_test

import (
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/testing/mounts"
)

// diskWith returns a disk whose files hold their own names.
func diskWith(t *testing.T, names ...string) fs.DirFS {
	disk := memfs.NewDisk()
	for _, name := range names {
		require.NoError(t, fs.WriteFile(t.Context(), disk, name, []byte(name)))
	}
	return disk
}

// contents maps the name of each file to what it holds.
func contents(t *testing.T, fsys fs.FS) map[string]string {
	files := map[string]string{}
	require.NoError(t, fs.Walk(t.Context(), fsys, ".", func(name string, entry fs.Entry) error {
		if entry.IsDir {
			return nil
		}
		data, err := fs.ReadFile(t.Context(), fsys, name)
		files[name] = string(data)
		return err
	}))
	return files
}

func TestALoneNFSClientSeesNothingAmiss(t *testing.T) {
	fstest.TestFS(t, func(t *testing.T) fs.FS { return mounts.CachedMisses(mounts.StaleReads(diskWith(t)), time.Now) })
}

func TestCachedMisses(t *testing.T) {
	ctx := t.Context()
	var now time.Time
	for name, refresh := range map[string]func(client fs.DirFS) error{
		"time passes":          func(fs.DirFS) error { now = now.Add(time.Second); return nil },
		"the parent is listed": func(client fs.DirFS) error { _, err := client.List(ctx, "round"); return err },
		"the name is made":     func(client fs.DirFS) error { return client.Mkdir(ctx, "round/rank") },
		"a file is put in it":  func(client fs.DirFS) error { return fs.Touch(ctx, client, "round/rank/other") },
	} {
		t.Run(name, func(t *testing.T) {
			server := diskWith(t, "round/first")
			client := mounts.CachedMisses(server, func() time.Time { return now })
			_, err := client.Stat(ctx, "round/rank/report")
			require.ErrorIs(t, err, fs.ErrNotExist)

			require.NoError(t, fs.Touch(ctx, server, "round/rank/report"))
			now = now.Add(29 * time.Second)
			entries, err := client.List(ctx, "round/rank")
			require.NoError(t, err)
			require.Empty(t, entries)
			_, err = fs.ReadFile(ctx, client, "round/rank/report")
			require.ErrorIs(t, err, fs.ErrNotExist)

			require.NoError(t, refresh(client))
			_, err = fs.ReadFile(ctx, client, "round/rank/report")
			require.NoError(t, err)
		})
	}
}

func TestStaleReads(t *testing.T) {
	server := diskWith(t, "file")
	r, err := mounts.StaleReads(server).Open(t.Context(), "file", 0, -1)
	require.NoError(t, err)
	defer r.Close()
	_, err = r.Read(make([]byte, 1))
	require.NoError(t, err)
	require.NoError(t, server.Remove(t.Context(), "file"))
	_, err = io.ReadAll(r)
	require.ErrorIs(t, err, syscall.ESTALE)
	require.ErrorIs(t, err, fs.ErrNotExist)
}

func TestRenameInto(t *testing.T) {
	mount := mounts.RenameInto(diskWith(t, "a/f", "b/f"))
	require.NoError(t, mount.Rename(t.Context(), "a", "target"))
	require.NoError(t, mount.Rename(t.Context(), "b", "target"))
	require.Equal(t, map[string]string{"target/f": "a/f", "target/b/f": "b/f"}, contents(t, mount))
}

func TestRenameByFile(t *testing.T) {
	mount := mounts.RenameByFile(diskWith(t, "a/f", "a/g", "b/f", "b/sub/h"))
	require.NoError(t, mount.Rename(t.Context(), "a", "target"))
	require.NoError(t, mount.Rename(t.Context(), "b", "target"))
	require.Equal(t, map[string]string{"target/f": "b/f", "target/g": "a/g", "target/sub/h": "b/sub/h"}, contents(t, mount))
	require.ErrorIs(t, mount.Rename(t.Context(), "b", "other"), fs.ErrNotExist)
}
