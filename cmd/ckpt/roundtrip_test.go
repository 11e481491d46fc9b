package main

import (
	"bytes"
	"crypto/rand"
	iofs "io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs/fsurl"
	"github.com/ckpt/ckpt/internal/testing/testenv"
)

// awkwardFolder holds the names that some store forbids or mangles.
func awkwardFolder(t *testing.T) string {
	names := []string{
		"a b+c%41", "line\nbreak", "__0x25__", "x../y", `back\slash`, ".hidden/.snapshot", "ends with dot./f.", " spaces ",
		"12:30", `q?x=1#"f"`, "模型/é", "%packed", "manifest.json", strings.Repeat("é", 120),
	}
	if runtime.GOOS == "linux" {
		names = append(names, "not utf-8 \xff", "Case", "case")
	}
	files := map[string][]byte{"empty": nil, "zeros": make([]byte, 1<<20), "large": make([]byte, 17<<20)}
	_, _ = rand.Read(files["large"])
	for _, name := range names {
		files[name] = []byte(name)
	}
	dir := t.TempDir()
	for name, data := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o777))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o666))
	}
	require.NoError(t, os.Mkdir(filepath.Join(dir, "empty folder"), 0o777))
	return dir
}

func requireSameFolder(t *testing.T, want, got string) {
	read := func(dir string) map[string]string {
		files := map[string]string{}
		require.NoError(t, filepath.WalkDir(dir, func(path string, entry iofs.DirEntry, err error) error {
			var data []byte
			if err == nil && !entry.IsDir() {
				data, err = os.ReadFile(path)
			}
			files[strings.TrimPrefix(path, dir)] = string(data)
			return err
		}))
		return files
	}
	wanted, found := read(want), read(got)
	require.Equal(t, len(wanted), len(found))
	for name, data := range wanted {
		require.True(t, found[name] == data, "%q", name)
	}
}

func TestAwkwardFolderTravelsBetweenAnyTwoStores(t *testing.T) {
	ckpt := func(t *testing.T, args ...string) {
		var out bytes.Buffer
		require.Zero(t, (&app{stdout: &out, stderr: &out, openFS: fsurl.Open}).execute(t.Context(), args), "%s", &out)
	}
	folder := awkwardFolder(t)
	requireRestores := func(t *testing.T, root string) {
		restored := filepath.Join(t.TempDir(), "restored")
		ckpt(t, "restore", root, restored)
		requireSameFolder(t, folder, restored)
	}
	testenv.AllRoots(t, func(t *testing.T, from string) {
		ckpt(t, "commit", from, folder, "--compress")
		requireRestores(t, from)
		testenv.AllRoots(t, func(t *testing.T, to string) {
			ckpt(t, "cp", from, to)
			requireRestores(t, to)
		})
	})
}
