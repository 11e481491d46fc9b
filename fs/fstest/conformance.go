// Package fstest tests implementations of [fs.FS] and the code that uses them.
// It has a conformance suite, and a wrapper that pauses or fails any call.
package fstest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/fs"
)

// TestFS checks everything that checkpoints rely on, except durability. open
// must return a new, empty FS each time.
func TestFS(t *testing.T, open func(t *testing.T) fs.FS) {
	for _, test := range []struct {
		name string
		run  func(suite)
	}{
		{"RoundTrip", suite.roundTrip},
		{"Ranges", suite.ranges},
		{"Missing", suite.missing},
		{"CreateIsExclusive", suite.createIsExclusive},
		{"FailedCreateLeavesNothing", suite.failedCreate},
		{"Cancellation", suite.cancellation},
		{"NamesStayBelowRoot", suite.badNames},
		{"ListAndRemove", suite.listAndRemove},
		{"Rename", suite.rename},
		{"RenameIsExclusive", suite.renameIsExclusive},
		{"Helpers", suite.helpers},
		{"Transfers", suite.transfers},
	} {
		t.Run(test.name, func(t *testing.T) {
			test.run(suite{require.New(t), t, t.Context(), open(t)})
		})
	}
}

type suite struct {
	*require.Assertions
	t    *testing.T
	ctx  context.Context
	fsys fs.FS
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(data) // never fails
	return data
}

// putFiles makes files that hold their own names.
func (s suite) putFiles(names ...string) {
	for _, name := range names {
		s.NoError(fs.WriteFile(s.ctx, s.fsys, name, []byte(name)))
	}
}

func (s suite) requireContents(name string, want []byte) {
	got, err := fs.ReadFile(s.ctx, s.fsys, name)
	s.NoError(err)
	s.True(bytes.Equal(want, got), "%s: got %d bytes that differ from the %d written", name, len(got), len(want))
}

func (s suite) requireAnswer(want bool, ask func(context.Context, fs.FS, string) (bool, error), name string) {
	got, err := ask(s.ctx, s.fsys, name)
	s.NoError(err)
	s.Equal(want, got, name)
}

func (s suite) roundTrip() {
	for i, size := range []int{0, 1, 4096, 300_001, 17<<20 + 3} {
		data := noise(size)
		for j, hint := range []int{0, size, size / 2, size * 2} {
			name := fmt.Sprintf("deep/er/%d é%%3A %d", i, j)
			s.NoError(s.fsys.Create(s.ctx, name, int64(hint), func(w io.Writer) error {
				for _, piece := range [][]byte{nil, data[:size/3], data[size/3:]} {
					if _, err := w.Write(piece); err != nil {
						return err
					}
				}
				return nil
			}))
			s.requireContents(name, data)
			entry, err := s.fsys.Stat(s.ctx, name)
			s.NoError(err)
			s.Equal(fs.Entry{Name: filepath.Base(name), Size: int64(size)}, entry)
		}
	}
}

func (s suite) ranges() {
	const size = 1<<20 + 77
	data := noise(size)
	s.NoError(fs.WriteFile(s.ctx, s.fsys, "f", data))
	for _, r := range [][2]int64{{0, 0}, {0, 1}, {5, 10}, {4096, 512 << 10}, {4097, 600_000}, {9, -1}, {size - 1, 5}, {size, 5}, {size, -1}, {size + 9, 1}} {
		want := data[min(r[0], size):]
		if r[1] >= 0 {
			want = want[:min(r[1], int64(len(want)))]
		}
		reader, err := s.fsys.Open(s.ctx, "f", r[0], r[1])
		s.NoError(err, "range %v", r)
		got, err := io.ReadAll(reader)
		s.NoError(errors.Join(err, reader.Close()), "range %v", r)
		s.True(bytes.Equal(want, got), "range %v", r)
	}
}

func (s suite) missing() {
	_, err := s.fsys.Stat(s.ctx, "no/such")
	s.ErrorIs(err, fs.ErrNotExist)
	_, err = s.fsys.Open(s.ctx, "no/such", 0, -1)
	s.ErrorIs(err, fs.ErrNotExist)
	for _, dir := range []string{".", "no/such"} {
		entries, err := s.fsys.List(s.ctx, dir)
		s.NoError(err)
		s.Empty(entries)
	}
	s.NoError(s.fsys.Remove(s.ctx, "no/such"))
}

// race runs rivals at once, and returns the only one that succeeded.
func (s suite) race(rival func(id string) error) string {
	errs := make([]error, 8)
	var rivals sync.WaitGroup
	for i := range errs {
		rivals.Go(func() { errs[i] = rival(fmt.Sprint(i)) })
	}
	rivals.Wait()
	var winners []string
	for i, err := range errs {
		if err == nil {
			winners = append(winners, fmt.Sprint(i))
		} else {
			s.ErrorIs(err, fs.ErrExist)
		}
	}
	s.Len(winners, 1)
	return winners[0]
}

func (s suite) createIsExclusive() {
	for round := range 5 {
		name := fmt.Sprint("race/", round)
		winner := s.race(func(id string) error { return fs.WriteFile(s.ctx, s.fsys, name, []byte(id)) })
		s.ErrorIs(fs.WriteFile(s.ctx, s.fsys, name, []byte("late")), fs.ErrExist)
		s.requireContents(name, []byte(winner))
	}
}

func (s suite) failedCreate() {
	broken := errors.New("the encoder broke")
	for _, size := range []int{10, 17 << 20} {
		s.ErrorIs(s.fsys.Create(s.ctx, "f", 0, func(w io.Writer) error {
			_, err := w.Write(noise(size))
			return errors.Join(err, broken)
		}), broken)
		s.requireAnswer(false, fs.Exists, "f")
	}
	s.putFiles("f")
}

func (s suite) cancellation() {
	s.putFiles("kept")
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	s.ErrorIs(s.fsys.Create(ctx, "f", 0, func(w io.Writer) error {
		_, err := w.Write([]byte("half"))
		cancel()
		return err
	}), context.Canceled)
	s.requireAnswer(false, fs.Exists, "f")
	_, err := s.fsys.List(ctx, ".")
	s.ErrorIs(err, context.Canceled)
	_, err = fs.ReadFile(ctx, s.fsys, "kept")
	s.ErrorIs(err, context.Canceled)
}

func (s suite) badNames() {
	for _, name := range []string{"", "../x", "/x", "a/../../x", "a//b", "a/"} {
		s.ErrorIs(fs.WriteFile(s.ctx, s.fsys, name, nil), fs.ErrInvalid, "%q", name)
		s.ErrorIs(s.fsys.Remove(s.ctx, name), fs.ErrInvalid, "%q", name)
		_, err := s.fsys.Open(s.ctx, name, 0, -1)
		s.ErrorIs(err, fs.ErrInvalid, "%q", name)
	}
}

func (s suite) listAndRemove() {
	s.putFiles("d/b", "d/a/x", "d/a/y/z", "d/a-1", "d/.hidden", "d/ab/c")
	entries, err := s.fsys.List(s.ctx, "d")
	s.NoError(err)
	s.Equal([]fs.Entry{
		{Name: ".hidden", Size: 9}, {Name: "a", IsDir: true}, {Name: "a-1", Size: 5}, {Name: "ab", IsDir: true}, {Name: "b", Size: 3},
	}, entries)
	_, err = s.fsys.List(s.ctx, "d/b")
	s.Error(err, "listing a file")
	s.NotErrorIs(err, fs.ErrNotExist)

	s.NoError(s.fsys.Remove(s.ctx, "d/a"))
	s.NoError(s.fsys.Remove(s.ctx, "d/b"))
	dirs, files, err := fs.ListNames(s.ctx, s.fsys, "d")
	s.NoError(err)
	s.Equal([]string{"ab"}, dirs)
	s.Equal([]string{".hidden", "a-1"}, files)
}

func (s suite) dirFS() fs.DirFS {
	dirFS, ok := s.fsys.(fs.DirFS)
	if !ok {
		s.t.Skip("an object store has no rename")
	}
	return dirFS
}

func (s suite) rename() {
	dirFS := s.dirFS()
	s.putFiles("a/x", "b/y", "f", "g")
	s.ErrorIs(dirFS.Rename(s.ctx, "a", "b"), fs.ErrExist)
	s.ErrorIs(dirFS.Rename(s.ctx, "none", "c"), fs.ErrNotExist)
	s.NoError(dirFS.Rename(s.ctx, "a", "new/parent/a"))
	s.requireContents("new/parent/a/x", []byte("a/x"))
	s.requireContents("b/y", []byte("b/y"))
	s.requireAnswer(false, fs.Exists, "a")
	s.NoError(dirFS.Rename(s.ctx, "f", "g"))
	s.requireContents("g", []byte("f"))
	s.NoError(dirFS.Mkdir(s.ctx, "empty/dir"))
	s.requireAnswer(true, fs.IsDir, "empty/dir")
}

func (s suite) renameIsExclusive() {
	dirFS := s.dirFS()
	for round := range 5 {
		for id := range 8 {
			s.putFiles(fmt.Sprintf("%d-%d/f", round, id))
		}
		target := fmt.Sprint("won-", round)
		winner := s.race(func(id string) error { return dirFS.Rename(s.ctx, fmt.Sprint(round, "-", id), target) })
		s.requireContents(target+"/f", fmt.Appendf(nil, "%d-%s/f", round, winner))
	}
}

func (s suite) helpers() {
	s.putFiles("d/f", "other")
	s.requireAnswer(true, fs.IsFile, "d/f")
	s.requireAnswer(false, fs.IsFile, "d")
	s.requireAnswer(true, fs.IsDir, "d")
	s.requireAnswer(false, fs.IsDir, "none")

	s.NoError(fs.Touch(s.ctx, s.fsys, "d/f"))
	s.NoError(fs.Touch(s.ctx, s.fsys, "d/new"))
	s.NoError(fs.Mkdir(s.ctx, s.fsys, "d"))
	s.Error(fs.Mkdir(s.ctx, s.fsys, "other"))

	s.ErrorIs(fs.Move(s.ctx, s.fsys, "none", "x"), fs.ErrNotExist)
	s.ErrorIs(fs.Move(s.ctx, s.fsys, "d/f", "other"), fs.ErrExist)
	s.ErrorIs(fs.Move(s.ctx, s.fsys, "d", "d/inside"), fs.ErrInvalid)
	s.NoError(fs.Move(s.ctx, s.fsys, "d", "moved"))
	s.requireContents("moved/f", []byte("d/f"))
	s.requireContents("moved/new", nil)
	s.requireAnswer(false, fs.Exists, "d")
}

func (s suite) transfers() {
	s.putFiles("tree/a", "tree/sub/b", "tree/sub/with space")
	local := filepath.Join(s.t.TempDir(), "down")
	s.NoError(fs.Download(s.ctx, s.fsys, "tree", local))
	data, err := os.ReadFile(filepath.Join(local, "sub", "b"))
	s.NoError(err)
	s.Equal("tree/sub/b", string(data))

	s.NoError(fs.Upload(s.ctx, local, s.fsys, "up"))
	s.requireContents("up/sub/with space", []byte("tree/sub/with space"))
	s.NoError(fs.Upload(s.ctx, filepath.Join(local, "a"), s.fsys, "one"))
	s.requireContents("one", []byte("tree/a"))
	s.ErrorIs(fs.Upload(s.ctx, local, s.fsys, "up"), fs.ErrExist)
	s.requireContents("up/a", []byte("tree/a"))
	s.ErrorIs(fs.Upload(s.ctx, local+"-none", s.fsys, "x"), fs.ErrNotExist)
}
