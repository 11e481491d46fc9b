package fs

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

// everyCall has a call of each method on a name.
var everyCall = map[string]func(ctx context.Context, l *LocalFS, name string) error{
	"Create": func(ctx context.Context, l *LocalFS, name string) error { return WriteFile(ctx, l, name, nil) },
	"Open": func(ctx context.Context, l *LocalFS, name string) error {
		_, err := ReadFile(ctx, l, name)
		return err
	},
	"Stat":   func(ctx context.Context, l *LocalFS, name string) error { _, err := l.Stat(ctx, name); return err },
	"List":   func(ctx context.Context, l *LocalFS, name string) error { _, err := l.List(ctx, name); return err },
	"Remove": func(ctx context.Context, l *LocalFS, name string) error { return l.Remove(ctx, name) },
	"Mkdir":  func(ctx context.Context, l *LocalFS, name string) error { return l.Mkdir(ctx, name) },
	"Rename": func(ctx context.Context, l *LocalFS, name string) error { return l.Rename(ctx, name, name) },
}

func TestLocalRootBehindABrokenLinkIsNotMissing(t *testing.T) {
	dir := t.TempDir()
	link, target := filepath.Join(dir, "link"), filepath.Join(dir, "unmounted")
	require.NoError(t, os.Symlink(target, link))
	for method, call := range everyCall {
		for _, root := range []string{link, filepath.Join(link, "runs/exp")} {
			for _, name := range []string{".", "f", "a/b"} {
				if name == "." && (method == "Create" || method == "Rename") {
					continue // the root is no file, and has no other name
				}
				err := call(t.Context(), Local(root), name)
				require.ErrorContains(t, err, link+" is a broken symbolic link to "+target, "%s %s in %s", method, name, root)
				require.NotErrorIs(t, err, ErrNotExist)
			}
		}
	}

	require.NoError(t, os.Mkdir(target, 0o777))
	below := Local(filepath.Join(link, "runs/exp"))
	_, err := below.Stat(t.Context(), "f")
	require.ErrorIs(t, err, ErrNotExist)
	require.NoError(t, Touch(t.Context(), below, "f"))
}

func TestLocalNeverWaitsOnWhatIsNotAFile(t *testing.T) {
	t.Chdir(t.TempDir()) // a socket's path must be short
	require.NoError(t, syscall.Mkfifo("named pipe", 0o666))
	require.NoError(t, os.Symlink(os.DevNull, "device"))
	socket, err := net.Listen("unix", "socket")
	require.NoError(t, err)
	defer socket.Close()

	returns := func(method, name string) error {
		result := make(chan error, 1)
		go func() { result <- everyCall[method](t.Context(), Local("."), name) }()
		select {
		case err := <-result:
			return err
		case <-time.After(10 * time.Second):
			require.FailNow(t, "hangs", "%s %s", method, name)
			return nil
		}
	}
	require.NoError(t, returns("List", "."))
	for _, name := range []string{"named pipe", "socket", "device"} {
		err := returns("Open", name)
		require.ErrorIs(t, err, syscall.EBADMSG)
		require.ErrorContains(t, err, "is a "+name+", not a regular file")
		for _, method := range []string{"List", "Mkdir", "Create"} {
			require.Error(t, returns(method, name), "%s %s", method, name)
		}
		for method := range everyCall {
			require.ErrorIs(t, returns(method, name+"/below"), syscall.ENOTDIR, "%s below %s", method, name)
		}
		require.NoError(t, returns("Remove", name))
	}
}

// withStaleHandles makes the next lookups fail as on NFS.
func withStaleHandles(l *LocalFS, count int) *LocalFS {
	isStale := func() bool {
		count--
		return count >= 0
	}
	l.openFile = func(path string, flag int, mode os.FileMode) (*os.File, error) {
		if isStale() {
			return nil, syscall.ESTALE
		}
		return os.OpenFile(path, flag, mode)
	}
	l.stat = func(path string) (os.FileInfo, error) {
		if isStale() {
			return nil, syscall.ESTALE
		}
		return os.Stat(path)
	}
	l.readDir = func(path string) ([]os.DirEntry, error) {
		if isStale() {
			return nil, syscall.ESTALE
		}
		return os.ReadDir(path)
	}
	return l
}

func TestLocalLooksAStaleNameUpAgain(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, Touch(t.Context(), Local(root), "d/f"))
	for _, test := range []struct {
		method, present string
		whenGone        error
	}{{"Open", "d/f", ErrNotExist}, {"Stat", "d/f", ErrNotExist}, {"List", "d", nil}} {
		call := everyCall[test.method]
		require.NoError(t, call(t.Context(), withStaleHandles(Local(root), 1), test.present), test.method)
		require.ErrorIs(t, call(t.Context(), withStaleHandles(Local(root), 1), "gone"), test.whenGone, test.method)

		// The whole mount is stale, which says nothing of the name.
		err := call(t.Context(), withStaleHandles(Local(root), 1000), "gone")
		require.ErrorIs(t, err, syscall.ESTALE, test.method)
		require.NotErrorIs(t, err, ErrNotExist, test.method)
	}
}

func TestLocalStaleReadIsAbsenceOnlyIfTheNameHasGone(t *testing.T) {
	for _, gone := range []bool{false, true} {
		local := Local(t.TempDir())
		require.NoError(t, WriteFile(t.Context(), local, "f", []byte("xy")))
		r, err := local.Open(t.Context(), "f", 0, -1)
		require.NoError(t, err)
		_, err = r.Read(make([]byte, 1))
		require.NoError(t, err)

		local.readAt = func(*os.File, []byte, int64) (int, error) { return 0, syscall.ESTALE }
		if gone {
			require.NoError(t, local.Remove(t.Context(), "f"))
		}
		_, err = io.ReadAll(r)
		require.ErrorIs(t, err, syscall.ESTALE)
		if gone {
			require.ErrorIs(t, err, ErrNotExist)
		} else {
			require.NotErrorIs(t, err, ErrNotExist)
		}
		require.NoError(t, r.Close())
	}
}

func TestLocalRemoveOutlastsRivals(t *testing.T) {
	local := Local(t.TempDir())
	local.sync = func(*os.File) error { return nil }
	for range 100 {
		require.NoError(t, Touch(t.Context(), local, "tree/sub/first"))
		var rivals errgroup.Group
		for rival := range 3 {
			rivals.Go(func() error {
				for i := range 20 {
					_ = Touch(t.Context(), local, fmt.Sprintf("tree/sub/%d-%d", rival, i)) // its folder may vanish
				}
				return nil
			})
			rivals.Go(func() error { return local.Remove(t.Context(), "tree") })
		}
		require.NoError(t, rivals.Wait())
	}
}
