package checkpoint_test

import (
	"bytes"
	"errors"
	"fmt"
	iofs "io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

func makeDir(t testing.TB, files map[string]string) string {
	dir := t.TempDir()
	for name, text := range files {
		require.NoError(t, fs.WriteFile(t.Context(), fs.Local(dir), name, []byte(text)))
	}
	return dir
}

func describeDir(t *testing.T, dir string) map[string]string {
	found := map[string]string{}
	require.NoError(t, filepath.Walk(dir, func(name string, info iofs.FileInfo, err error) error {
		if err != nil || name == dir {
			return err
		}
		data, _ := os.ReadFile(name) // nothing for a folder
		found[name[len(dir)+1:]] = fmt.Sprintf("%v %v %s", info.IsDir(), info.Mode()&0o100, data)
		return nil
	}))
	return found
}

func commitDir(t testing.TB, fsys fs.FS, options checkpoint.Options, dir string) (checkpoint.Info, error) {
	return mustOpen(t, fsys, options).SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: checkpoint.DirPart, State: checkpoint.Dir{Path: dir}})
}

func extract(t *testing.T, fsys fs.FS, options checkpoint.ExtractOptions) map[string]string {
	out := filepath.Join(t.TempDir(), "new", "out")
	_, err := checkpoint.Store{FS: fsys}.ExtractMatching(t.Context(), out, options)
	require.NoError(t, err)
	return describeDir(t, out)
}

func TestAnyLegalNameRoundTrips(t *testing.T) {
	files := map[string]string{"empty": ""}
	names := []string{
		"a/b/c.bin", "12:30:00", "with space ", "100%", "%41", "a+b&c?d#e", "tab\tline\nescape\x1b", `back\slash`, "é/日本",
		".snapshot/x", "..dots", "dots..", "__0x2f__", "manifest.json", "x%packed", "*", "run.sh",
		strings.Repeat(":", 255), strings.Repeat(strings.Repeat("d", 200)+"/", 4) + "deep",
	}
	if runtime.GOOS == "linux" {
		names = append(names, "not-utf8-\xff\xfe", "Case", "case")
	}
	for _, name := range names {
		files[name] = name
	}
	dir := makeDir(t, files)
	require.NoError(t, errors.Join(os.MkdirAll(filepath.Join(dir, "hollow", "a:b"), 0o777), os.Chmod(filepath.Join(dir, "run.sh"), 0o755)))
	everywhere(t, func(t *testing.T, fsys fs.FS) {
		for _, compress := range []bool{false, true} {
			_, err := commitDir(t, fsys, checkpoint.Options{Compress: compress}, dir)
			require.NoError(t, err)
			require.Equal(t, describeDir(t, dir), extract(t, fsys, checkpoint.ExtractOptions{}))
		}
		data, err := fs.ReadFile(t.Context(), fsys, "ckpt-00000001/files/a/b/c.bin")
		require.NoError(t, err)
		require.Equal(t, "a/b/c.bin", string(data))
	})
}

func TestLinksAreFollowedOrRefusedByName(t *testing.T) {
	dir, disk := makeDir(t, map[string]string{"f": "x"}), memfs.NewDisk()
	require.NoError(t, os.Symlink(makeDir(t, map[string]string{"g": "y"}), filepath.Join(dir, "linked")))
	_, err := commitDir(t, disk, checkpoint.Options{}, dir)
	require.NoError(t, err)
	require.Contains(t, extract(t, disk, checkpoint.ExtractOptions{}), "linked/g")

	odd := filepath.Join(dir, "odd")
	for _, create := range []func() error{
		func() error { return os.Symlink("nowhere", odd) },
		func() error { return os.Symlink(".", odd) },
		func() error { return syscall.Mkfifo(odd, 0o666) },
	} {
		require.NoError(t, create())
		_, err := commitDir(t, disk, checkpoint.Options{}, dir)
		require.ErrorContains(t, err, odd)
		require.NoError(t, os.Remove(odd))
	}
}

func TestFileThatChangesFailsTheSave(t *testing.T) {
	dir := makeDir(t, map[string]string{"f": "x"})
	_, err := commitDir(t, failWhen(memfs.NewDisk(), nil, func(c fstest.Call) bool {
		return strings.HasSuffix(c.Name, "/f") && os.WriteFile(filepath.Join(dir, "f"), []byte("longer"), 0o666) != nil
	}), checkpoint.Options{}, dir)
	require.ErrorContains(t, err, "changed while it was being saved")
}

func TestExtractIsAllOrNothing(t *testing.T) {
	dir, disk := makeDir(t, map[string]string{"a": "1", "b/c": "2"}), memfs.NewDisk()
	_, err := commitDir(t, disk, checkpoint.Options{}, dir)
	require.NoError(t, err)
	parent := t.TempDir()
	t.Chdir(makeDir(t, nil))
	require.NoError(t, os.Mkdir(filepath.Join(parent, "empty"), 0o700))
	for _, target := range []string{filepath.Join(parent, "new"), filepath.Join(parent, "empty"), "."} {
		abs, err := filepath.Abs(target)
		require.NoError(t, err)
		before := describeDir(t, filepath.Dir(abs))
		undo := rewrite(t, disk, "ckpt-00000001/files/b/c", flip)
		_, err = checkpoint.Store{FS: disk}.ExtractMatching(t.Context(), target, checkpoint.ExtractOptions{})
		require.ErrorIs(t, err, checkpoint.ErrCorrupt)
		require.Equal(t, before, describeDir(t, filepath.Dir(abs)))

		undo()
		_, err = checkpoint.Store{FS: disk}.ExtractMatching(t.Context(), target, checkpoint.ExtractOptions{})
		require.NoError(t, err)
		require.Equal(t, describeDir(t, dir), describeDir(t, abs))
		require.FileExists(t, filepath.Join(target, "a"))
	}
}

func TestExtractRanks(t *testing.T) {
	disk := memfs.NewDisk()
	j := launch(t, disk, "id", 2, checkpoint.Options{})
	for _, text := range []string{"old", "new"} {
		dirs := []string{makeDir(t, map[string]string{"0": text, "both": "x"}), makeDir(t, map[string]string{"1": text, "both": "x"})}
		require.NoError(t, errors.Join(eachRank(2, func(rank int) error {
			_, err := j[rank].SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "files", State: checkpoint.Dir{Path: dirs[rank]}})
			return err
		})...))
	}
	require.Contains(t, extract(t, disk, checkpoint.ExtractOptions{}), "rank-00001/both")
	require.Len(t, extract(t, disk, checkpoint.ExtractOptions{Merge: true}), 3)

	rewrite(t, disk, "ckpt-00000002/files/rank-00000/0", flip)
	own := extract(t, disk, checkpoint.ExtractOptions{Rank: new(1)})
	require.Len(t, own, 2)
	require.Contains(t, own["1"], "old", "damage to another rank's file makes this one fall back too")
}

func TestIncrementalStoresOnlyChangedChunks(t *testing.T) {
	const mib = 1 << 20
	weights := make([]byte, 9*mib+5)
	_, _ = rand.NewChaCha8([32]byte{}).Read(weights[:6*mib])
	for _, compress := range []bool{false, true} {
		disk := memfs.NewDisk()
		options := checkpoint.Options{Keep: checkpoint.Policy{Last: 1}, Incremental: true, Compress: compress, MaxChain: 2}
		for round, wantStored := range []int64{0, mib, mib, 0} {
			weights[round*mib+7]++
			info, err := commitDir(t, disk, options, makeDir(t, map[string]string{fmt.Sprint("renamed", round): string(weights)}))
			require.NoError(t, err)
			if wantStored > 0 {
				require.Equal(t, wantStored, info.StoredBytes)
			} else {
				require.Empty(t, info.Ancestors)
				require.Equal(t, compress, info.StoredBytes < 7*mib)
				require.Less(t, disk.Used(), info.StoredBytes+mib, "the old chain is freed")
			}

			c, err := checkpoint.Store{FS: disk}.Inspect(t.Context(), checkpoint.Newest)
			require.NoError(t, err)
			file := c.Source(checkpoint.DirPart).Shares[0].Files[0]
			all, err := file.ReadAll(t.Context())
			require.NoError(t, err)
			require.True(t, bytes.Equal(weights, all))
			across := make([]byte, 5*mib)
			require.NoError(t, file.Read(t.Context(), checkpoint.Range{Offset: 2*mib - 3, Data: across}))
			require.True(t, bytes.Equal(weights[2*mib-3:][:len(across)], across))
			require.ErrorIs(t, file.Read(t.Context(), checkpoint.Range{Offset: 5 * mib, Data: across}), checkpoint.ErrIncompatible)
		}
	}
}

func TestManyFilesAreRestoredTogether(t *testing.T) {
	files := map[string]string{"large": strings.Repeat("x", 1<<20)}
	for i := range 300 {
		files[fmt.Sprintf("%d/%d", i%7, i)] = fmt.Sprint(i)
	}
	dir, disk, target := makeDir(t, files), memfs.NewBucket(), filepath.Join(t.TempDir(), "new")
	require.NoError(t, os.Chmod(filepath.Join(dir, "0", "0"), 0o755))
	_, err := commitDir(t, disk, checkpoint.Options{}, dir)
	require.NoError(t, err)
	_, err = checkpoint.Store{FS: disk}.ExtractMatching(t.Context(), target, checkpoint.ExtractOptions{})
	require.NoError(t, err)
	require.Equal(t, describeDir(t, dir), describeDir(t, target))
}

func TestFoldersWithoutAnyFilePruneNothing(t *testing.T) {
	full, empty := makeDir(t, map[string]string{"weights": "1"}), t.TempDir()
	withAndWithoutCache(t, func(t *testing.T, fsys fs.FS, options checkpoint.Options) {
		options.Keep.Last = 1
		j := startRanks(t, options, fsys, fsys)
		countAfterSaving := func(dirs ...string) int {
			require.NoError(t, errors.Join(eachRank(len(j), func(rank int) error {
				_, err := j[rank].SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "files", State: checkpoint.Dir{Path: dirs[rank]}})
				return err
			})...))
			require.NoError(t, j.flush(t.Context()))
			infos, err := checkpoint.Store{FS: fsys}.List(t.Context())
			require.NoError(t, err)
			return len(infos)
		}
		require.Equal(t, 1, countAfterSaving(full, full))
		require.Equal(t, 2, countAfterSaving(empty, empty))
		require.Equal(t, 1, countAfterSaving(empty, full))
	})
}
