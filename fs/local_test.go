package fs

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/mem"
)

func TestLocalSyncsWhatAPowerCutCouldLose(t *testing.T) {
	base := t.TempDir()
	local := Local(filepath.Join(base, "root"))
	var synced []string
	local.sync = func(f *os.File) error {
		name, err := filepath.Rel(base, f.Name())
		synced = append(synced, name)
		return err
	}
	require.NoError(t, WriteFile(t.Context(), local, "stage/1/f", []byte("x")))
	require.Equal(t, []string{".", "root", "root/stage", "root/stage/1/f", "root/stage/1"}, synced)

	synced = nil
	require.NoError(t, local.Rename(t.Context(), "stage/1", "done"))
	require.Equal(t, []string{"root", "root/stage"}, synced)
}

func TestLocalReportsAFailedSync(t *testing.T) {
	local := Local(t.TempDir())
	local.sync = func(*os.File) error { return syscall.EIO }
	require.ErrorIs(t, WriteFile(t.Context(), local, "f", []byte("x")), syscall.EIO)
	require.NoFileExists(t, filepath.Join(local.root, "f"))
}

func TestLocalSyncsTogetherAfterTheLastWrite(t *testing.T) {
	local := Local(t.TempDir())
	root, err := os.Open(local.root)
	require.NoError(t, err)
	defer root.Close()
	want := []string{"sync", "sync", "sync", "written"}
	if canSyncFilesystem(root) {
		want = []string{"written", "sync all", "sync"}
	}
	var events []string
	local.sync = func(*os.File) error { events = append(events, "sync"); return nil }
	local.syncAll = func(dir *os.File) error { events = append(events, "sync all"); return syncFilesystem(dir) }
	require.NoError(t, local.SyncTogether(func(batch *LocalFS) error {
		defer func() { events = append(events, "written") }()
		return WriteFile(t.Context(), batch, "dir/f", []byte("x"))
	}))
	require.Equal(t, want, events)

	local.syncAll = func(*os.File) error { return syscall.EIO }
	if canSyncFilesystem(root) {
		require.ErrorIs(t, local.SyncTogether(func(*LocalFS) error { return nil }), syscall.EIO)
	}
	require.ErrorIs(t, local.SyncTogether(func(*LocalFS) error { return syscall.ENOSPC }), syscall.ENOSPC)
}

func TestLocalRootThatIsAFileIsNotMissing(t *testing.T) {
	root := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(root, nil, 0o666))
	_, err := Local(root).List(t.Context(), ".")
	require.ErrorIs(t, err, syscall.ENOTDIR)
	require.ErrorIs(t, Touch(t.Context(), Local(root), "f"), syscall.ENOTDIR)
}

func TestLocalTakesAnyMixOfAlignments(t *testing.T) {
	source := rand.NewChaCha8([32]byte{})
	rng := rand.New(source)
	pool := mem.Aligned(6 << 20)
	_, _ = source.Read(pool)
	sizes := []int{1, 4095, 4096, minDirect, minDirect + 1, mem.BlockSize, mem.BlockSize + 4096}
	pick := func(from []byte) []byte { return from[rng.IntN(2):][:sizes[rng.IntN(len(sizes))]] }
	scratch := mem.Aligned(len(pool))

	for range 25 {
		local := Local(t.TempDir())
		var want bytes.Buffer
		require.NoError(t, local.Create(t.Context(), "f", rng.Int64N(2)*rng.Int64N(20<<20), func(w io.Writer) (err error) {
			for range 1 + rng.IntN(6) {
				_, writeErr := io.MultiWriter(w, &want).Write(pick(pool))
				err = errors.Join(err, writeErr)
			}
			return err
		}))
		offset := min(want.Len(), rng.IntN(3)*sizes[rng.IntN(3)])
		r, err := local.Open(t.Context(), "f", int64(offset), -1)
		require.NoError(t, err)
		var got []byte
		for err == nil {
			var n int
			p := pick(scratch)
			n, err = r.Read(p)
			got = append(got, p[:n]...)
		}
		require.Equal(t, io.EOF, err)
		require.NoError(t, r.Close())
		require.True(t, bytes.Equal(want.Bytes()[offset:], got))
	}
}

func TestLocalReportsAWriteThatFailsInTheBackground(t *testing.T) {
	name := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(name, nil, 0o666))
	readOnly, err := os.Open(name)
	require.NoError(t, err)
	defer readOnly.Close()

	w := &localWriter{ctx: t.Context(), file: readOnly}
	for range minDirect / mem.PageSize { // gathered, and written only by finish
		_, err := w.Write(make([]byte, mem.PageSize))
		require.NoError(t, err)
	}
	require.ErrorIs(t, w.finish(nil), syscall.EBADF)
}

func TestLocalRefusesAURL(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, root := range []string{"s3://key:secret@bucket/run", "HDFS://namenode/run", "other://x", filepath.Join("gs://bucket", "run")} {
		local := Local(root)
		_, listErr := local.List(t.Context(), ".")
		for _, err := range []error{listErr, Touch(t.Context(), local, "file"), local.Mkdir(t.Context(), ".")} {
			require.ErrorIs(t, err, ErrInvalid, root)
			require.NotContains(t, err.Error()+local.String(), "secret")
		}
	}
	left, err := os.ReadDir(".")
	require.NoError(t, err)
	require.Empty(t, left)
	for _, root := range []string{"./s3://bucket", "12:30/run", "run:/a"} {
		require.NoError(t, Touch(t.Context(), Local(root), "file"))
	}
}
