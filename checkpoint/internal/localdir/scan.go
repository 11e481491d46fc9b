// Package localdir owns the ways between a folder on local disk and a checkpoint:
// scanning one to be saved, and placing stored files as one.
//
// A file that changes after the scan fails its copy. A placed folder is filled only
// once all its files are written and verified, and a failure leaves it as it was.
package localdir

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/internal/mem"
)

// Meta is what the manifest keeps of a folder besides its files.
type Meta struct {
	EmptyDirs   []format.EscapedName `json:"empty_dirs,omitempty"`
	Executables []format.EscapedName `json:"executables,omitempty"`
}

// A Listing is a folder's contents at the time of its Scan.
type Listing struct {
	Files []File
	Meta  Meta
	root  string
}

// Scan lists the folder at root. It follows symbolic links, and refuses a broken or
// circular one, and whatever is neither a file nor a folder.
func Scan(ctx context.Context, root string) (*Listing, error) {
	top, err := os.Stat(root)
	if err != nil {
		return nil, err
	}
	if !top.IsDir() {
		return nil, fmt.Errorf("%s is not a folder", root)
	}
	l := &Listing{root: root}
	return l, l.visit(ctx, ".", []os.FileInfo{top})
}

func (l *Listing) visit(ctx context.Context, dir string, parents []os.FileInfo) error {
	entries, err := os.ReadDir(filepath.Join(l.root, dir))
	if err := errors.Join(err, ctx.Err()); err != nil {
		return err
	}
	if len(entries) == 0 && dir != "." {
		l.Meta.EmptyDirs = append(l.Meta.EmptyDirs, format.EscapedName(dir))
	}
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		local := filepath.Join(l.root, name)
		info, err := os.Stat(local)
		switch {
		case err != nil && entry.Type() == os.ModeSymlink:
			return fmt.Errorf("cannot follow a symbolic link: %w", err)
		case err != nil:
			return err
		case info.Mode().IsRegular():
			l.Files = append(l.Files, File{Name: name, path: local, scanned: info})
			if info.Mode()&0o100 != 0 {
				l.Meta.Executables = append(l.Meta.Executables, format.EscapedName(name))
			}
		case !info.IsDir():
			return fmt.Errorf("%s is neither a file nor a folder", local)
		case slices.ContainsFunc(parents, func(parent os.FileInfo) bool { return os.SameFile(parent, info) }):
			return fmt.Errorf("%s links to a folder that contains it", local)
		default:
			if err := l.visit(ctx, name, append(parents, info)); err != nil {
				return err
			}
		}
	}
	return nil
}

// A File is a regular file that Scan found.
type File struct {
	// Name is relative to the scanned folder.
	Name    string
	path    string
	scanned os.FileInfo
}

// Size returns the file's length at the time of the scan.
func (f File) Size() int64 { return f.scanned.Size() }

// CopyTo writes the file to w, and fails if it has changed since the scan.
func (f File) CopyTo(_ context.Context, w io.Writer) error {
	file, err := os.Open(f.path)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := mem.Pump(w, file); err != nil {
		return err
	}
	now, err := file.Stat()
	if err == nil && (!os.SameFile(now, f.scanned) || now.Size() != f.Size() || !now.ModTime().Equal(f.scanned.ModTime())) {
		return fmt.Errorf("%s changed while it was being saved", f.path)
	}
	return err
}
