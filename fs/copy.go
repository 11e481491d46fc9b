package fs

import (
	"context"
	"io"
	"path"
	"path/filepath"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/internal/mem"
)

const copyWorkers = 8

// Copy copies the file or tree at from in src to the name to in dst, several
// files at a time. It replaces nothing: an existing file fails it with ErrExist.
// After a failure the files that were finished stay, and no partial file does.
func Copy(ctx context.Context, src FS, from string, dst FS, to string) error {
	top, err := src.Stat(ctx, from)
	if err != nil {
		return err
	}
	if !top.IsDir {
		return copyFile(ctx, src, from, dst, to, top.Size)
	}
	// List first, so that a copy into the tree itself ends.
	type item struct {
		name string
		Entry
	}
	items := []item{{from, top}}
	err = Walk(ctx, src, from, func(name string, entry Entry) error {
		items = append(items, item{name, entry})
		return nil
	})
	if err != nil {
		return err
	}
	workers, ctx := errgroup.WithContext(ctx)
	workers.SetLimit(copyWorkers)
	for _, item := range items {
		target := path.Join(to, item.name)
		if from != "." {
			target = path.Join(to, strings.TrimPrefix(item.name, from))
		}
		workers.Go(func() error {
			if item.IsDir {
				return Mkdir(ctx, dst, target)
			}
			return copyFile(ctx, src, item.name, dst, target, item.Size)
		})
	}
	return workers.Wait()
}

// Upload is [Copy] from a local file or tree.
func Upload(ctx context.Context, localPath string, dst FS, to string) error {
	src, from, err := splitLocal(localPath)
	if err != nil {
		return err
	}
	return Copy(ctx, src, from, dst, to)
}

// Download is [Copy] to a local file or tree.
func Download(ctx context.Context, src FS, from, localPath string) error {
	dst, to, err := splitLocal(localPath)
	if err != nil {
		return err
	}
	return Copy(ctx, src, from, dst, to)
}

func splitLocal(localPath string) (parent FS, name string, err error) {
	abs, err := filepath.Abs(localPath)
	return Local(filepath.Dir(abs)), filepath.Base(abs), err
}

func copyFile(ctx context.Context, src FS, from string, dst FS, to string, size int64) error {
	return dst.Create(ctx, to, size, func(w io.Writer) error {
		r, err := src.Open(ctx, from, 0, -1)
		if err != nil {
			return err
		}
		defer r.Close()
		return mem.Pump(w, r)
	})
}
