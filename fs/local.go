package fs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
)

// A LocalFS is a folder on a mounted disk. Large transfers use direct I/O where
// the filesystem takes it; elsewhere only sequential writes are needed.
type LocalFS struct {
	root string
	sync func(*os.File) error
}

var _ DirFS = (*LocalFS)(nil)

// Local returns the folder at root, which the first write creates.
func Local(root string) *LocalFS {
	return &LocalFS{root: filepath.Clean(root), sync: (*os.File).Sync}
}

// String returns the root's path.
func (l *LocalFS) String() string { return l.root }

func (l *LocalFS) resolve(ctx context.Context, name string) (string, error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	return filepath.Join(l.root, name), CheckName(name)
}

// Create implements [FS].
func (l *LocalFS) Create(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	path, err := l.resolve(ctx, name)
	if err != nil {
		return err
	}
	if err := l.mkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	w := &localWriter{ctx: ctx, file: file, sizeHint: sizeHint}
	err = w.finish(write(w))
	if err == nil {
		err = l.sync(file)
	}
	err = errors.Join(err, file.Close())
	if err != nil {
		_ = os.Remove(path) // the first error is the one that explains
		return err
	}
	return l.syncDir(filepath.Dir(path))
}

// Open implements [FS].
func (l *LocalFS) Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	path, err := l.resolve(ctx, name)
	if err != nil {
		return nil, err
	}
	if offset < 0 {
		return nil, &os.PathError{Op: "open at negative offset", Path: path, Err: ErrInvalid}
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err == nil && info.IsDir() {
		err = &os.PathError{Op: "open", Path: path, Err: syscall.EISDIR}
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	end := info.Size()
	if length >= 0 && length < end-offset {
		end = offset + length
	}
	return newLocalReader(ctx, file, offset, end), nil
}

// Stat implements [FS]. It follows symbolic links.
func (l *LocalFS) Stat(ctx context.Context, name string) (Entry, error) {
	path, err := l.resolve(ctx, name)
	if err != nil {
		return Entry{}, err
	}
	info, err := os.Stat(path)
	if err != nil {
		return Entry{}, err
	}
	if info.IsDir() {
		return Entry{Name: filepath.Base(name), IsDir: true}, nil
	}
	return Entry{Name: filepath.Base(name), Size: info.Size()}, nil
}

// List implements [FS]. It follows symbolic links, and lists a broken one as an
// empty file.
func (l *LocalFS) List(ctx context.Context, dir string) ([]Entry, error) {
	path, err := l.resolve(ctx, dir)
	if err != nil {
		return nil, err
	}
	children, err := os.ReadDir(path)
	if errors.Is(err, ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	entries := make([]Entry, 0, len(children))
	for _, child := range children {
		entry := Entry{Name: child.Name(), IsDir: true}
		if !child.IsDir() {
			entry, err = l.Stat(ctx, filepath.Join(dir, child.Name()))
			switch {
			case err == nil:
			case child.Type() == os.ModeSymlink:
				entry = Entry{Name: child.Name()}
			case errors.Is(err, ErrNotExist):
				continue // removed since the listing
			default:
				return nil, err
			}
		}
		entries = append(entries, entry)
	}
	return entries, nil
}

// Remove implements [FS].
func (l *LocalFS) Remove(ctx context.Context, name string) error {
	path, err := l.resolve(ctx, name)
	if err != nil {
		return err
	}
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	return l.syncDirIfPresent(filepath.Dir(path))
}

// Mkdir implements [DirFS].
func (l *LocalFS) Mkdir(ctx context.Context, dir string) error {
	path, err := l.resolve(ctx, dir)
	if err != nil {
		return err
	}
	if err := l.mkdirAll(path); err != nil {
		return err
	}
	return l.syncDir(path)
}

// Rename implements [DirFS].
func (l *LocalFS) Rename(ctx context.Context, from, to string) error {
	source, err := l.resolve(ctx, from)
	if err != nil {
		return err
	}
	target, err := l.resolve(ctx, to)
	if err != nil {
		return err
	}
	if err := l.mkdirAll(filepath.Dir(target)); err != nil {
		return err
	}
	// os.Rename looks before it leaps; the system call alone is atomic.
	if err := syscall.Rename(source, target); err != nil {
		return &os.LinkError{Op: "rename", Old: source, New: target, Err: err}
	}
	if err := l.syncDir(filepath.Dir(target)); err != nil {
		return err
	}
	if filepath.Dir(source) == filepath.Dir(target) {
		return nil
	}
	return l.syncDirIfPresent(filepath.Dir(source))
}

// mkdirAll syncs the parent of each folder it makes; otherwise a power cut could
// take a synced file away along with its folder.
func (l *LocalFS) mkdirAll(path string) error {
	info, err := os.Stat(path)
	switch {
	case err == nil && info.IsDir():
		return nil
	case err == nil:
		return &os.PathError{Op: "mkdir", Path: path, Err: syscall.ENOTDIR}
	case !errors.Is(err, ErrNotExist) || path == filepath.Dir(path):
		return err
	}
	if err := l.mkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o777); err != nil && !errors.Is(err, ErrExist) {
		return err
	}
	return l.syncDir(filepath.Dir(path))
}

func (l *LocalFS) syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("sync folder: %w", err)
	}
	err = l.sync(dir)
	if errors.Is(err, syscall.EINVAL) || errors.Is(err, errors.ErrUnsupported) {
		err = nil // some network mounts have no folder sync to ask for
	}
	return errors.Join(err, dir.Close())
}

func (l *LocalFS) syncDirIfPresent(path string) error {
	if err := l.syncDir(path); !errors.Is(err, ErrNotExist) {
		return err
	}
	return nil
}
