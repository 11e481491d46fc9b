package fs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

// This file tells absence and damage from what only looks like them on a mount.

// staleTries is how often a name is looked up while NFS answers ESTALE.
const staleTries = 3

// lookUp runs a call that finds a path. NFS answers ESTALE when it used a cached
// handle to something that another host has deleted. That drops the handle, so the
// next call tells whether the name is really gone.
func (l *LocalFS) lookUp(call func() error) error {
	err := call()
	for tries := 1; tries < staleTries && errors.Is(err, syscall.ESTALE); tries++ {
		err = call()
	}
	return l.explainAbsence(err)
}

// explainAbsence returns err, unless it matches ErrNotExist because of a broken
// link to the root.
func (l *LocalFS) explainAbsence(err error) error {
	if errors.Is(err, ErrNotExist) {
		if linkErr := l.checkRootLinks(); linkErr != nil {
			return linkErr
		}
	}
	return err
}

// checkRootLinks fails if the root is, or lies below, a link to nothing. Storage
// that is not mounted must not read as an empty root.
func (l *LocalFS) checkRootLinks() error {
	path := l.root
	info, err := os.Lstat(path)
	for errors.Is(err, ErrNotExist) && path != filepath.Dir(path) {
		path = filepath.Dir(path)
		info, err = os.Lstat(path)
	}
	if err != nil || info.Mode().Type() != os.ModeSymlink {
		return nil
	}
	if _, err := os.Stat(path); !errors.Is(err, ErrNotExist) {
		return nil
	}
	target, _ := os.Readlink(path)
	return fmt.Errorf("%s is a broken symbolic link to %s; mount or restore its target, or remove the link", path, target)
}

// openRegular opens a regular file for reading, and returns its size.
func (l *LocalFS) openRegular(path string) (file *os.File, size int64, err error) {
	err = l.lookUp(func() error {
		file, size, err = l.openRegularOnce(path)
		return err
	})
	return file, size, err
}

func (l *LocalFS) openRegularOnce(path string) (*os.File, int64, error) {
	// Without O_NONBLOCK, opening a named pipe waits for a writer.
	file, err := l.openFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil && !errors.Is(err, ErrNotExist) {
		// A socket cannot be opened at all.
		if info, statErr := os.Stat(path); statErr == nil && !info.Mode().IsRegular() {
			return nil, 0, checkRegular(path, info)
		}
	}
	if errors.Is(err, syscall.EWOULDBLOCK) {
		file, err = l.openFile(path, os.O_RDONLY, 0) // wait for a file server to give up its lease
	}
	if err != nil {
		return nil, 0, err
	}
	info, err := file.Stat()
	if err == nil {
		err = checkRegular(path, info)
	}
	if err != nil {
		return nil, 0, errors.Join(err, file.Close())
	}
	_ = syscall.SetNonblock(int(file.Fd()), false) // FUSE would pass the flag on with each read
	return file, info.Size(), nil
}

func checkRegular(path string, info os.FileInfo) error {
	var err error
	switch mode := info.Mode(); {
	case mode.IsRegular():
		return nil
	case mode.IsDir():
		err = syscall.EISDIR
	case mode&os.ModeNamedPipe != 0:
		err = notRegularError("a named pipe")
	case mode&os.ModeSocket != 0:
		err = notRegularError("a socket")
	default:
		err = notRegularError("a device")
	}
	return &os.PathError{Op: "open", Path: path, Err: err}
}

// A notRegularError says what was found in a file's place. It counts as damage.
type notRegularError string

func (e notRegularError) Error() string { return "is " + string(e) + ", not a regular file" }
func (e notRegularError) Unwrap() error { return syscall.EBADMSG }

// explainStaleRead adds ErrNotExist to the ESTALE of a read, if the name has gone.
// The read cannot go on in another file of that name, whose bytes may differ.
func (l *LocalFS) explainStaleRead(path string, stale error) error {
	file, _, err := l.openRegular(path) // unlike stat, open asks the server
	if err == nil {
		_ = file.Close()
	}
	if errors.Is(err, ErrNotExist) {
		return fmt.Errorf("%w: %w", stale, ErrNotExist)
	}
	return stale
}
