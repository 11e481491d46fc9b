package disk

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/tiered"
	"github.com/ckpt/ckpt/trainstatus"
)

// A faultyFolder fails all its reads, or all its writes, once a number of them have passed.
type faultyFolder struct {
	Folder
	failure     error
	failsWrites bool
	isArmed     atomic.Bool
	left        atomic.Int64
}

func (f *faultyFolder) Open(cacheBytes int64) (tiered.Cold, error) {
	return f.open(cacheBytes, func(rows file) file { return faultyFile{rows, f} })
}

func (f *faultyFolder) fails(isWrite bool) bool {
	return f.isArmed.Load() && isWrite == f.failsWrites && f.left.Add(-1) < 0
}

type faultyFile struct {
	file
	folder *faultyFolder
}

func (f faultyFile) ReadAt(b []byte, offset int64) (int, error) {
	if f.folder.fails(false) {
		return 0, f.folder.failure
	}
	return f.file.ReadAt(b, offset)
}

func (f faultyFile) WriteAt(b []byte, offset int64) (int, error) {
	if f.folder.fails(true) {
		n, _ := f.file.WriteAt(b[:len(b)/2], offset)
		return n, f.folder.failure
	}
	return f.file.WriteAt(b, offset)
}

func newTable(t *testing.T, config ps.SparseConfig) *ps.SparseTable {
	table, err := ps.NewSparseTable(config, ps.Place{})
	require.NoError(t, err)
	t.Cleanup(table.Close)
	return table
}

func rowsOf(t *testing.T, table *ps.SparseTable) (rows []float32) {
	require.NoError(t, table.Scan(func(key uint64, row []float32) error {
		rows = append(append(rows, float32(key)), row...)
		return nil
	}))
	return rows
}

func push(table *ps.SparseTable, keys []uint64) error {
	err := table.Push(0, keys, slices.Repeat([]float32{1}, len(keys)*table.Layout().PushWidth))
	table.Step()
	return err
}

func TestAFailedCallChangesNoRow(t *testing.T) {
	for name, folder := range map[string]*faultyFolder{
		"full disk":   {failure: syscall.ENOSPC, failsWrites: true},
		"write error": {failure: syscall.EIO, failsWrites: true},
		"read error":  {failure: syscall.EIO},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			config := ps.SparseConfig{Dim: 100, Mode: ps.Sync, DecayRate: 0.5, DeleteThreshold: 0.1}
			want := newTable(t, config)
			folder.Folder, config.Memory, config.Disk = Folder(t.TempDir()), 64<<10, folder
			got, random := newTable(t, config), rand.New(rand.NewPCG(1, 2))
			saver, err := checkpoint.Open(t.Context(), memfs.NewDisk(), checkpoint.Options{Deltas: true})
			require.NoError(t, err)
			defer saver.Close()

			failures := 0
			for round := range 150 {
				keys := make([]uint64, 100)
				for i := range keys {
					keys[i] = random.Uint64N(3000)
				}
				call := func(table *ps.SparseTable) (err error) {
					switch {
					case round%25 == 24:
						_, err = table.TryShrink()
					case round%10 == 9 && table == got:
						_, err = saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "rows", State: got})
					case round%10 != 9:
						err = push(table, keys)
					}
					return err
				}
				folder.left.Store(random.Int64N(4))
				folder.isArmed.Store(random.IntN(3) == 0)
				err := call(got)
				folder.isArmed.Store(false)
				if err == nil {
					require.NoError(t, call(want))
					continue
				}
				failures++
				require.ErrorContains(t, err, folder.failure.Error())
				require.Equal(t, errors.Is(folder.failure, syscall.ENOSPC), errors.Is(err, ps.ErrFull), "%v", err)
			}
			require.Greater(t, failures, 10)
			require.Equal(t, rowsOf(t, want), rowsOf(t, got))

			_, err = saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "rows", State: got})
			require.NoError(t, err)
			_, err = saver.LoadCheckpoint(t.Context(), checkpoint.Part{Name: "rows", State: got})
			require.NoError(t, err)
			require.Equal(t, rowsOf(t, want), rowsOf(t, got))
		})
	}
}

func TestAFailureThatCannotBeReturnedStopsTheTable(t *testing.T) {
	folder := &faultyFolder{Folder: Folder(t.TempDir()), failure: syscall.ENOSPC, failsWrites: true}
	table := newTable(t, ps.SparseConfig{Memory: 1 << 10, Disk: folder})
	keys := []uint64{1, 2, 3, 4, 5, 6, 7, 8, 9, 10}
	require.NoError(t, push(table, keys))
	folder.isArmed.Store(true)
	require.NoError(t, table.Pull([]uint64{1, 99}, make([]float32, 2*table.Layout().PullWidth)), "pulls go on")
	table.Shrink()
	folder.isArmed.Store(false)
	_, err := table.Capture(t.Context(), checkpoint.CaptureRequest{})
	require.ErrorContains(t, err, "needs a load")
}

func TestDamagedFilesFailASave(t *testing.T) {
	dir := t.TempDir()
	table := newTable(t, ps.SparseConfig{Memory: 1 << 10, Disk: Folder(dir)})
	keys := make([]uint64, 2000)
	for i := range keys {
		keys[i] = uint64(i)
	}
	require.NoError(t, push(table, keys))
	flushed, err := table.Capture(t.Context(), checkpoint.CaptureRequest{})
	require.NoError(t, err)
	flushed.Release()
	files, err := filepath.Glob(filepath.Join(dir, "*", "rows"))
	require.NoError(t, err)
	require.NotEmpty(t, files)
	for _, name := range files {
		data, err := os.ReadFile(name)
		require.NoError(t, err)
		for at := 100; at < len(data); at += maxExtentBytes {
			data[at] ^= 1
		}
		require.NoError(t, os.WriteFile(name, data, 0o600))
	}
	saver, err := checkpoint.Open(t.Context(), memfs.NewDisk(), checkpoint.Options{})
	require.NoError(t, err)
	defer saver.Close()
	_, err = saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "rows", State: table})
	require.ErrorContains(t, err, "checksum mismatch")
}

func TestOnlyLeftoversAreDeleted(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{subfolderPrefix + "killed", "other"} {
		require.NoError(t, os.MkdirAll(filepath.Join(dir, name, "files"), 0o777))
	}
	inUse, err := Folder(dir).Open(0)
	require.NoError(t, err)
	defer inUse.Close()
	newTable(t, ps.SparseConfig{Memory: 1 << 10, Disk: Folder(dir)})
	require.NoDirExists(t, filepath.Join(dir, subfolderPrefix+"killed"))
	require.DirExists(t, filepath.Join(dir, "other", "files"))
	require.DirExists(t, inUse.(*database).dir.Name())

	_, err = ps.NewSparseTable(ps.SparseConfig{Memory: 1 << 10, Disk: Folder(filepath.Join(os.DevNull, "rows"))}, ps.Place{})
	require.ErrorContains(t, err, "not a directory")
}
