// Package fs is the storage that checkpoints are written to: a small interface,
// a local-disk implementation, and helpers that work on any implementation.
//
// Names are slash-separated and relative to the root of an FS, and "." is the
// root itself. Errors match those of io/fs. An outage, a refusal or a missing
// bucket never matches [ErrNotExist].
package fs

import (
	"context"
	"io"
	iofs "io/fs"
	"strings"
)

// The errors of io/fs, repeated so that callers need only one package named fs.
var (
	ErrNotExist = iofs.ErrNotExist
	ErrExist    = iofs.ErrExist
	ErrInvalid  = iofs.ErrInvalid
)

// An FS is a strongly consistent store of immutable files, safe for concurrent
// use. A call that fails may still have taken effect.
//
// An FS that is not also a [DirFS] is an object store: a file appears whole or
// not at all, and a folder exists exactly while it holds a file.
type FS interface {
	// Create makes a file, and its parent folders, from what write produces.
	// Of racing calls one wins; the others fail with ErrExist and change
	// nothing. On success the file survives a power cut. If write fails, its
	// error is returned and no file is left.
	//
	// sizeHint is the expected size, or 0 if unknown; it only tunes the transfer.
	// write may be called again to start over, so it must be repeatable.
	Create(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error

	// Open reads up to length bytes from offset, or to the end if length is
	// negative. A range is cut to the file's size. The reader returns io.EOF only
	// at the true end of the range, never for a broken stream. An error that
	// matches syscall.EBADMSG means the store found the bytes damaged for good.
	Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error)

	// Stat describes a file or folder.
	Stat(ctx context.Context, name string) (Entry, error)

	// List returns a folder's children, sorted by name. A missing folder has
	// none; a file is an error.
	List(ctx context.Context, dir string) ([]Entry, error)

	// Remove deletes a file or a whole tree, not atomically. A missing name is
	// not an error.
	Remove(ctx context.Context, name string) error

	// String is the root's path or URL, with no credentials and no query.
	String() string
}

// A DirFS has real folders and an atomic rename. A file that is being created,
// or whose writer died, may be visible in part.
type DirFS interface {
	FS

	// Mkdir durably makes a folder and its parents. An existing folder is fine, and
	// its entries are made durable.
	Mkdir(ctx context.Context, dir string) error

	// Rename atomically and durably moves a file or folder, making the target's
	// parents. A file replaces a file. A folder never replaces a folder that
	// holds anything: that fails with ErrExist.
	Rename(ctx context.Context, from, to string) error
}

// An Entry describes a file or folder.
type Entry struct {
	Name  string // the last element of the path
	Size  int64  // 0 for a folder
	IsDir bool
}

// CheckName returns an error matching [ErrInvalid] unless name stays below the
// root and has one spelling. Unlike io/fs, it allows names that are not UTF-8.
func CheckName(name string) error {
	if !iofs.ValidPath(strings.ToValidUTF8(name, "?")) || strings.ContainsRune(name, 0) {
		return &iofs.PathError{Op: "check name", Path: name, Err: ErrInvalid}
	}
	return nil
}
