package fstest

import (
	"context"
	"errors"
	"io"

	"github.com/ckpt/ckpt/fs"
)

// A Phase is a moment within a call.
type Phase int

const (
	// Before is when the call has had no effect.
	Before Phase = iota
	// Midway is when a Create has written its bytes but not synced or published
	// them, or when a Remove has deleted one file of a tree.
	Midway
	// After is when the call has succeeded. An error here is a lost reply.
	After
)

// A Call is what a [Hook] is told.
type Call struct {
	Op    string // the method's name, such as "Create"
	Name  string // for Rename, the target
	Phase Phase
}

// A Hook may pause a call, or fail it by returning an error.
type Hook func(ctx context.Context, call Call) error

// Intercept returns fsys with hook run at each phase of each call. The result is
// an [fs.DirFS] exactly when fsys is.
func Intercept(fsys fs.FS, hook Hook) fs.FS {
	base := intercepted{fsys, hook}
	if dirFS, ok := fsys.(fs.DirFS); ok {
		return interceptedDirs{base, dirFS}
	}
	return base
}

type intercepted struct {
	fs.FS
	hook Hook
}

func (f intercepted) around(ctx context.Context, op, name string, call func() error) error {
	if err := f.hook(ctx, Call{op, name, Before}); err != nil {
		return err
	}
	if err := call(); err != nil {
		return err
	}
	return f.hook(ctx, Call{op, name, After})
}

func (f intercepted) Create(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	return f.around(ctx, "Create", name, func() error {
		return f.FS.Create(ctx, name, sizeHint, func(w io.Writer) error {
			if err := write(w); err != nil {
				return err
			}
			return f.hook(ctx, Call{"Create", name, Midway})
		})
	})
}

func (f intercepted) Open(ctx context.Context, name string, offset, length int64) (r io.ReadCloser, err error) {
	err = f.around(ctx, "Open", name, func() error {
		r, err = f.FS.Open(ctx, name, offset, length)
		return err
	})
	if err != nil && r != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, err
}

func (f intercepted) Stat(ctx context.Context, name string) (entry fs.Entry, err error) {
	err = f.around(ctx, "Stat", name, func() error {
		entry, err = f.FS.Stat(ctx, name)
		return err
	})
	return entry, err
}

func (f intercepted) List(ctx context.Context, dir string) (entries []fs.Entry, err error) {
	err = f.around(ctx, "List", dir, func() error {
		entries, err = f.FS.List(ctx, dir)
		return err
	})
	return entries, err
}

func (f intercepted) Remove(ctx context.Context, name string) error {
	return f.around(ctx, "Remove", name, func() error {
		if first, found := f.firstFile(ctx, name); found {
			if err := f.FS.Remove(ctx, first); err != nil {
				return err
			}
			if err := f.hook(ctx, Call{"Remove", name, Midway}); err != nil {
				return err
			}
		}
		return f.FS.Remove(ctx, name)
	})
}

func (f intercepted) firstFile(ctx context.Context, dir string) (first string, found bool) {
	stop := errors.New("found")
	err := fs.Walk(ctx, f.FS, dir, func(name string, entry fs.Entry) error {
		first = name
		if !entry.IsDir {
			return stop
		}
		return nil
	})
	return first, errors.Is(err, stop)
}

type interceptedDirs struct {
	intercepted
	dirs fs.DirFS
}

func (f interceptedDirs) Mkdir(ctx context.Context, dir string) error {
	return f.around(ctx, "Mkdir", dir, func() error { return f.dirs.Mkdir(ctx, dir) })
}

func (f interceptedDirs) Rename(ctx context.Context, from, to string) error {
	return f.around(ctx, "Rename", to, func() error { return f.dirs.Rename(ctx, from, to) })
}
