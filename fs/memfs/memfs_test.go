package memfs_test

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
)

func TestDisk(t *testing.T) {
	fstest.TestFS(t, func(*testing.T) fs.FS { return memfs.NewDisk() })
}

func TestBucket(t *testing.T) {
	fstest.TestFS(t, func(*testing.T) fs.FS { return memfs.NewBucket() })
}

func TestInterceptChangesNothingByItself(t *testing.T) {
	fstest.TestFS(t, func(*testing.T) fs.FS {
		return fstest.Intercept(memfs.NewDisk(), func(context.Context, fstest.Call) error { return nil })
	})
}

func TestOnlyAPowerCutLosesUnsyncedBytes(t *testing.T) {
	for want, stop := range map[string]func(*memfs.Disk) *memfs.Disk{"new": (*memfs.Disk).Crash, "": (*memfs.Disk).PowerCut} {
		disk := memfs.NewDisk()
		require.NoError(t, fs.WriteFile(t.Context(), disk, "synced", []byte("old")))
		var rebooted *memfs.Disk
		dying := fstest.Intercept(disk, func(_ context.Context, call fstest.Call) error {
			if call.Phase == fstest.Midway {
				rebooted = stop(disk)
			}
			return nil
		})
		require.ErrorIs(t, fs.WriteFile(t.Context(), dying, "unsynced", []byte("new")), memfs.ErrCrashed)
		for name, want := range map[string]string{"synced": "old", "unsynced": want} {
			got, err := fs.ReadFile(t.Context(), rebooted, name)
			require.NoError(t, err)
			require.Equal(t, want, string(got))
		}
	}
}

func TestDiskFillsUp(t *testing.T) {
	disk := memfs.NewDisk()
	disk.SetCapacity(5)
	require.NoError(t, fs.WriteFile(t.Context(), disk, "a", []byte("1234")))
	require.ErrorIs(t, fs.WriteFile(t.Context(), disk, "b", []byte("12")), syscall.ENOSPC)
	require.NoError(t, disk.Remove(t.Context(), "a"))
	require.NoError(t, fs.WriteFile(t.Context(), disk, "b", []byte("12")))
}

func ExampleIntercept() {
	ctx, bucket := context.Background(), memfs.NewBucket()
	lossy := fstest.Intercept(bucket, func(_ context.Context, call fstest.Call) error {
		if call.Phase == fstest.After {
			return errors.New("reply lost")
		}
		return nil
	})
	fmt.Println(fs.Touch(ctx, lossy, "f"))
	fmt.Println(fs.Exists(ctx, bucket, "f"))
	// Output:
	// reply lost
	// true <nil>
}
