package cache

import (
	"context"
	"io"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sync/semaphore"

	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

// A roomyDisk repeats a write that finds the disk full, after freeing every copy in the
// cache folder that a store has. It frees those of other roots and ranks too, whose jobs may have ended.
type roomyDisk struct {
	fs.DirFS
	options Options
	// freeing makes writes that fail together wait for the room that the first is making.
	freeing *semaphore.Weighted
}

func (d *roomyDisk) Create(ctx context.Context, name string, sizeHint int64, write func(io.Writer) error) error {
	return d.withRoom(ctx, name, func() error { return d.DirFS.Create(ctx, name, sizeHint, write) })
}

func (d *roomyDisk) Rename(ctx context.Context, from, to string) error {
	return d.withRoom(ctx, to, func() error { return d.DirFS.Rename(ctx, from, to) })
}

// withRoom frees twice, since the first time another process may still have been deleting.
func (d *roomyDisk) withRoom(ctx context.Context, name string, write func() error) error {
	err := write()
	for tries := 0; tries < 2 && ledger.IsDiskFull(err) && d.freeing.Acquire(ctx, 1) == nil; tries++ {
		wait.Yield(ctx, name)
		d.options.freeAllStored(ctx)
		d.freeing.Release(1)
		err = write()
	}
	return err
}

// rootFolder matches the cache's own folders, since Dir may hold other things too.
var rootFolder = regexp.MustCompile(`^[0-9a-f]{32}(\.|$)`)

// freeAllStored passes over what it cannot remove, such as another user's files.
func (o Options) freeAllStored(ctx context.Context) {
	top := o.Disk(o.Dir)
	roots, _, _ := fs.ListNames(ctx, top, ".")
	for _, root := range roots {
		if !rootFolder.MatchString(root) {
			continue
		}
		dirs, _, _ := fs.ListNames(ctx, top, root)
		for _, dir := range dirs {
			switch {
			case strings.HasPrefix(dir, fetchesPrefix):
				_ = top.Remove(ctx, path.Join(root, dir))
			case strings.HasPrefix(dir, "rank-"):
				freeStored(ctx, o.Disk(filepath.Join(o.Dir, root, dir)), uploadedFile, recoveredFile)
			}
		}
	}
}

// freeStored removes from a rank's folder each entry that has one of the marks, and the earlier entries
// of its writer. The oldest go first, because the mark is what keeps them from being recovered.
func freeStored(ctx context.Context, disk fs.FS, marks ...string) {
	l, _ := list(ctx, disk)
	for _, dir := range l.trash {
		_ = disk.Remove(ctx, dir)
	}
	stored := map[int64]int64{} // by writer
	for _, name := range l.entries {
		_, files, _ := fs.ListNames(ctx, disk, name.dir)
		i := slices.IndexFunc(marks, func(mark string) bool { return slices.Contains(files, mark) })
		// A copy of the root may still lack a recovered save, so the writer's file must no longer vouch for it.
		if i >= 0 && (marks[i] != recoveredFile || removeWriterFiles(ctx, disk, l.writers, name.opened) == nil) {
			stored[name.opened] = name.number
		}
	}
	for _, name := range l.entries {
		if name.number <= stored[name.opened] && discard(ctx, disk, name.dir) != nil {
			return
		}
	}
}

func removeWriterFiles(ctx context.Context, disk fs.FS, writers []ledger.Owner, opened int64) error {
	if i := slices.IndexFunc(writers, func(w ledger.Owner) bool { return w.Opened == opened }); i >= 0 {
		return disk.Remove(ctx, writerFile(writers[i]))
	}
	return nil
}
