package hdfs

import (
	"bytes"
	"context"
	"fmt"
	"io"
	iofs "io/fs"
	"math/rand/v2"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	gohdfs "github.com/colinmarc/hdfs/v2"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

const smallBlock = 1 << 20

func open(t testing.TB, url string, opts Options) *FS {
	t.Helper()
	f, err := Open(t.Context(), url, opts)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, f.Close()) })
	return f
}

// fresh returns the URL of a new folder on the shared server, which is removed
// with the test.
func fresh(t testing.TB) string {
	url := testenv.Remote(t, "CKPT_TEST_HDFS")
	f := open(t, url, Options{ConfDir: confDir(t)})
	t.Cleanup(func() { require.NoError(t, f.Remove(context.Background(), ".")) })
	return url
}

func smallBlocks(t testing.TB) Options {
	return Options{ConfDir: confDir(t, "dfs.blocksize", fmt.Sprint(smallBlock))}
}

// bareClient connects to f's cluster without the driver.
func bareClient(t testing.TB, f *FS) *gohdfs.Client {
	client, err := gohdfs.NewClient(f.settings.client)
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(data)
	return data
}

func requireFile(t *testing.T, fsys fs.FS, name string, want []byte) {
	t.Helper()
	got, err := fs.ReadFile(t.Context(), fsys, name)
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, got), "%s: read %d bytes that differ from the %d written", name, len(got), len(want))
}

func requireMissing(t *testing.T, fsys fs.FS, name string) {
	t.Helper()
	_, err := fsys.Stat(t.Context(), name)
	require.ErrorIs(t, err, fs.ErrNotExist)
}

// inHalves writes data, calling between in the middle.
func inHalves(data []byte, between func()) func(io.Writer) error {
	return func(w io.Writer) error {
		if _, err := w.Write(data[:len(data)/2]); err != nil {
			return err
		}
		between()
		_, err := w.Write(data[len(data)/2:])
		return err
	}
}

func TestConformance(t *testing.T) {
	testenv.Need(t, "CKPT_TEST_HDFS")
	fstest.TestFS(t, func(t *testing.T) fs.FS { return open(t, fresh(t), Options{ConfDir: confDir(t)}) })
}

func TestRefusalsAreNotAbsence(t *testing.T) {
	url := fresh(t)
	owner := open(t, url, Options{ConfDir: confDir(t, "fs.permissions.umask-mode", "077")})
	fstest.TestRefusals(t, owner, func(t *testing.T, _ string) fs.FS {
		return open(t, strings.Replace(url, "//", "//stranger@", 1), smallBlocks(t))
	})
}

func TestBlockEdges(t *testing.T) {
	f := open(t, fresh(t), smallBlocks(t))
	for _, size := range []int{smallBlock - 1, smallBlock, smallBlock + 1, 2 * smallBlock} {
		name, data := fmt.Sprint(size), noise(size)
		require.NoError(t, f.Create(t.Context(), name, 0, func(w io.Writer) error {
			_, _ = w.Write(data)
			_, err := w.Write(nil)
			return err
		}))
		requireFile(t, f, name, data)

		const offset = smallBlock - 700
		r, err := f.Open(t.Context(), name, offset, 1400)
		require.NoError(t, err)
		require.NoError(t, iotest.TestReader(r, data[offset:min(offset+1400, size)]))
		require.NoError(t, r.Close())
	}
}

func TestParallelRanges(t *testing.T) {
	f, data := open(t, fresh(t), smallBlocks(t)), noise(4*smallBlock)
	require.NoError(t, fs.WriteFile(t.Context(), f, "f", data))
	const step = 300_001
	got := make([]byte, len(data))
	var readers errgroup.Group
	for offset := 0; offset < len(data); offset += step {
		readers.Go(func() error {
			r, err := f.Open(t.Context(), "f", int64(offset), step)
			if err != nil {
				return err
			}
			defer r.Close()
			_, err = io.ReadFull(r, got[offset:min(offset+step, len(data))])
			return err
		})
	}
	require.NoError(t, readers.Wait())
	require.True(t, bytes.Equal(data, got))
}

func TestLongListing(t *testing.T) {
	f := open(t, fresh(t), smallBlocks(t))
	names := make([]string, 1050) // the NameNode sends 1,000 at a time
	var makers errgroup.Group
	makers.SetLimit(16)
	for i := range names {
		names[i] = fmt.Sprintf("%c%04d", []rune("aé")[i/600], i)
		makers.Go(func() error { return f.Mkdir(t.Context(), names[i]) })
	}
	require.NoError(t, makers.Wait())
	dirs, _, err := fs.ListNames(t.Context(), f, ".")
	require.NoError(t, err)
	require.Equal(t, names, dirs)
}

func TestRefusalsAreFinalAndSayWhy(t *testing.T) {
	url, ctx := fresh(t), t.Context()
	f := open(t, url, Options{ConfDir: confDir(t, "fs.permissions.umask-mode", "077")})
	stranger := open(t, strings.Replace(url, "//", "//stranger@", 1), smallBlocks(t))
	require.NoError(t, fs.WriteFile(ctx, f, "dir/file", nil))
	_, readFolder := f.Open(ctx, "dir", 0, -1)
	_, strangerList := stranger.List(ctx, "dir")
	for i, test := range []struct{ err, want error }{
		{fs.WriteFile(ctx, f, "12:30", nil), fs.ErrInvalid},
		{fs.WriteFile(ctx, f, "\xff", nil), fs.ErrInvalid},
		{fs.WriteFile(ctx, f, ".snapshot", nil), fs.ErrInvalid},
		{fs.WriteFile(ctx, f, "dir/.snapshot/x", nil), fs.ErrInvalid},
		{f.Rename(ctx, "dir", "a:b"), fs.ErrInvalid},
		{fs.WriteFile(ctx, f, "dir", nil), fs.ErrExist},
		{fs.WriteFile(ctx, f, "dir/file/x", nil), syscall.ENOTDIR},
		{f.Mkdir(ctx, "dir/file"), syscall.ENOTDIR},
		{readFolder, syscall.EISDIR},
		{strangerList, iofs.ErrPermission},
		{stranger.Remove(ctx, "dir"), iofs.ErrPermission},
		{fs.WriteFile(ctx, stranger, "x", nil), iofs.ErrPermission},
	} {
		require.ErrorIs(t, test.err, test.want, i)
		require.ErrorContains(t, test.err, url, i)
		require.False(t, fs.IsTransient(test.err), i)
	}

	tooMany := open(t, url, Options{ConfDir: confDir(t, "dfs.replication", "9999")})
	err := fs.WriteFile(ctx, tooMany, "x", nil)
	require.ErrorContains(t, err, "exceeds maximum")
	require.NotContains(t, err.Error(), "org.apache", "a stack trace")
	require.False(t, fs.IsTransient(err))
}

// The client closes each of these files without complaint, or leaves it behind.
func TestFileTakenFromItsWriter(t *testing.T) {
	f, ctx, data := open(t, fresh(t), smallBlocks(t)), t.Context(), noise(3*smallBlock)

	err := f.Create(ctx, "moved", 0, inHalves(data, func() { require.NoError(t, f.Rename(ctx, "moved", "elsewhere")) }))
	require.ErrorIs(t, err, fs.ErrNotExist)

	err = f.Create(ctx, "swapped", 0, inHalves(data, func() {
		require.NoError(t, f.Rename(ctx, "swapped", "elsewhere"))
		require.NoError(t, fs.WriteFile(ctx, f, "swapped", data))
	}))
	require.ErrorIs(t, err, fs.ErrExist)
	requireFile(t, f, "swapped", data)

	err = f.Create(ctx, "deleted", 0, inHalves(data, func() {
		require.NoError(t, f.Remove(ctx, "deleted"))
		require.NoError(t, fs.WriteFile(ctx, f, "deleted", []byte("successor")))
	}))
	require.Error(t, err)
	requireFile(t, f, "deleted", []byte("successor"))
}

func TestClose(t *testing.T) {
	f, ctx := open(t, fresh(t), smallBlocks(t)), t.Context()
	require.NoError(t, fs.WriteFile(ctx, f, "f", noise(smallBlock)))
	r, err := f.Open(ctx, "f", 0, -1)
	require.NoError(t, err)

	var kept io.Writer
	require.NoError(t, f.Create(ctx, "done", 0, func(w io.Writer) error { kept = w; return nil }))
	_, err = kept.Write([]byte("late"))
	require.ErrorIs(t, err, iofs.ErrClosed)

	err = f.Create(ctx, "cut", 0, inHalves(noise(100), func() { require.NoError(t, f.Close()) }))
	require.ErrorIs(t, err, iofs.ErrClosed)
	_, err = io.ReadAll(r)
	require.ErrorIs(t, err, iofs.ErrClosed)
	_, err = f.List(ctx, ".")
	require.ErrorIs(t, err, iofs.ErrClosed)
	require.NoError(t, f.Close())
}

// Not parallel, since it counts the goroutines of the whole process.
func TestNothingOutlivesClose(t *testing.T) {
	url := testenv.Remote(t, "CKPT_TEST_HDFS")
	f, ctx := open(t, url, smallBlocks(t)), t.Context()
	require.Panics(t, func() {
		_ = f.Create(ctx, "f", 0, inHalves(noise(smallBlock), func() { panic("the encoder broke") }))
	})
	requireMissing(t, f, "f")
	require.NoError(t, f.Remove(ctx, "."))
	require.NoError(t, f.Close())
	require.Eventually(t, func() bool {
		stacks := make([]byte, 1<<20)
		return !bytes.Contains(stacks[:runtime.Stack(stacks, true)], []byte("colinmarc"))
	}, 30*time.Second, 10*time.Millisecond)
}
