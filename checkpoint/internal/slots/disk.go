package slots

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"os"
	"path/filepath"

	"github.com/ckpt/ckpt/fs"
)

// A disk is a private folder in memory. Unlike a store it syncs nothing, and Create writes over
// the file that is there, since pages that are in use already are several times cheaper than new ones.
type disk string

func (d disk) String() string { return string(d) }

func (d disk) path(name string) string { return filepath.Join(string(d), filepath.FromSlash(name)) }

func (d disk) Create(_ context.Context, name string, _ int64, write func(io.Writer) error) error {
	if err := os.MkdirAll(filepath.Dir(d.path(name)), 0o700); err != nil {
		return err
	}
	file, err := os.OpenFile(d.path(name), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	return cmp.Or(overwrite(file, write), file.Close())
}

func overwrite(file *os.File, write func(io.Writer) error) error {
	buffered := bufio.NewWriterSize(struct{ io.Writer }{file}, 32<<10)
	if err := cmp.Or(write(buffered), buffered.Flush()); err != nil {
		return err
	}
	size, err := file.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	return file.Truncate(size)
}

func (d disk) Open(_ context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	file, err := os.Open(d.path(name))
	if err != nil {
		return nil, err
	}
	if length < 0 {
		length = math.MaxInt64 - offset
	}
	return &section{io.NewSectionReader(file, offset, length), file}, nil
}

type section struct {
	reader io.Reader
	io.Closer
}

// Read gives at most a chunk, which is then checked while it is in the processor's cache.
func (s *section) Read(p []byte) (int, error) { return s.reader.Read(p[:min(len(p), 1<<20)]) }

func (d disk) Stat(_ context.Context, name string) (fs.Entry, error) {
	info, err := os.Stat(d.path(name))
	if err != nil {
		return fs.Entry{}, err
	}
	return fs.Entry{Name: info.Name(), Size: info.Size(), IsDir: info.IsDir()}, nil
}

// List leaves out the sizes.
func (d disk) List(_ context.Context, dir string) (entries []fs.Entry, _ error) {
	found, err := os.ReadDir(d.path(dir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range found {
		entries = append(entries, fs.Entry{Name: entry.Name(), IsDir: entry.IsDir()})
	}
	return entries, err
}

func (d disk) Remove(_ context.Context, name string) error { return os.RemoveAll(d.path(name)) }
