package fs

import (
	"context"
	"io"
	iofs "io/fs"
	"time"
)

// View presents fsys as a read-only io/fs.FS whose calls use ctx.
func View(ctx context.Context, fsys FS) iofs.FS { return view{ctx, fsys} }

type view struct {
	ctx  context.Context
	fsys FS
}

func (v view) Open(name string) (iofs.File, error) {
	if !iofs.ValidPath(name) {
		return nil, &iofs.PathError{Op: "open", Path: name, Err: ErrInvalid}
	}
	entry, err := v.fsys.Stat(v.ctx, name)
	if err != nil {
		return nil, &iofs.PathError{Op: "open", Path: name, Err: err}
	}
	if entry.IsDir {
		children, err := v.fsys.List(v.ctx, name)
		if err != nil {
			return nil, err
		}
		return &viewDir{fileInfo{entry}, children}, nil
	}
	r, err := v.fsys.Open(v.ctx, name, 0, -1)
	if err != nil {
		return nil, err
	}
	return viewFile{fileInfo{entry}, r}, nil
}

type fileInfo struct{ entry Entry }

func (i fileInfo) Name() string                 { return i.entry.Name }
func (i fileInfo) Size() int64                  { return i.entry.Size }
func (i fileInfo) IsDir() bool                  { return i.entry.IsDir }
func (i fileInfo) ModTime() time.Time           { return time.Time{} }
func (i fileInfo) Sys() any                     { return nil }
func (i fileInfo) Stat() (iofs.FileInfo, error) { return i, nil }

func (i fileInfo) Mode() iofs.FileMode {
	if i.entry.IsDir {
		return iofs.ModeDir | 0o555
	}
	return 0o444
}

type viewFile struct {
	fileInfo
	io.ReadCloser
}

type viewDir struct {
	fileInfo
	unread []Entry
}

func (d *viewDir) Close() error { return nil }

func (d *viewDir) Read([]byte) (int, error) {
	return 0, &iofs.PathError{Op: "read folder", Path: d.Name(), Err: ErrInvalid}
}

func (d *viewDir) ReadDir(n int) ([]iofs.DirEntry, error) {
	if n > 0 && len(d.unread) == 0 {
		return nil, io.EOF
	}
	if n <= 0 || n > len(d.unread) {
		n = len(d.unread)
	}
	entries := make([]iofs.DirEntry, n)
	for i := range entries {
		entries[i] = iofs.FileInfoToDirEntry(fileInfo{d.unread[i]})
	}
	d.unread = d.unread[n:]
	return entries, nil
}
