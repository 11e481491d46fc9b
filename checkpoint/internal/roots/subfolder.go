package roots

import (
	"context"
	"errors"
	"io"
	"path"
	"strings"

	"github.com/ckpt/ckpt/fs"
)

// A subfolder is a read-only view of a folder as a root of its own.
type subfolder struct {
	parent fs.FS
	dir    string
}

// A dirSubfolder says that its parent has rename, which changes how a root is read.
type dirSubfolder struct{ subfolder }

func subfolderOf(parent fs.FS, dir string) fs.FS {
	if dir == "." {
		return parent
	}
	if _, hasRename := parent.(fs.DirFS); hasRename {
		return dirSubfolder{subfolder{parent, dir}}
	}
	return subfolder{parent, dir}
}

func (s subfolder) Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	return s.parent.Open(ctx, path.Join(s.dir, name), offset, length)
}

func (s subfolder) Stat(ctx context.Context, name string) (fs.Entry, error) {
	return s.parent.Stat(ctx, path.Join(s.dir, name))
}

func (s subfolder) List(ctx context.Context, dir string) ([]fs.Entry, error) {
	return s.parent.List(ctx, path.Join(s.dir, dir))
}

func (s subfolder) String() string { return strings.TrimSuffix(s.parent.String(), "/") + "/" + s.dir }

func (subfolder) Create(context.Context, string, int64, func(io.Writer) error) error {
	return errors.ErrUnsupported
}

func (subfolder) Remove(context.Context, string) error { return errors.ErrUnsupported }

func (dirSubfolder) Mkdir(context.Context, string) error { return errors.ErrUnsupported }

func (dirSubfolder) Rename(context.Context, string, string) error { return errors.ErrUnsupported }
