package atomicfs

import (
	"context"
	"errors"
	"fmt"
	"path"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

// Probe refuses a store on which two rivals could both publish. n is a number that
// the caller has claimed.
func (t Tree) Probe(ctx context.Context, n int64) error {
	isExclusive, flaw := t.isCreateExclusive, "ignores conditional creates (If-None-Match)"
	if t.HasRename() {
		isExclusive, flaw = t.isRenameExclusive, "renames a folder onto one that is not empty, as hdfs-fuse, s3fs and gcsfuse do"
	}
	for range attempts { // a rival's prune may sweep the probe in mid-way
		scratch := format.NewStageDir(n)
		exclusive, err := isExclusive(ctx, scratch)
		if err != nil {
			return err
		}
		_ = t.FS.Remove(ctx, scratch) // or a later prune sweeps it
		if exclusive {
			return nil
		}
	}
	return fmt.Errorf("%s %s, so commits to it would not be safe", t.FS, flaw)
}

func (t Tree) isCreateExclusive(ctx context.Context, name string) (bool, error) {
	if err := fs.Touch(ctx, t.FS, name); err != nil {
		return false, err
	}
	return isRefusal(fs.WriteFile(ctx, t.FS, name, nil))
}

func (t Tree) isRenameExclusive(ctx context.Context, dir string) (bool, error) {
	dirFS, source, target := t.FS.(fs.DirFS), path.Join(dir, "source"), path.Join(dir, "target")
	if err := fs.Touch(ctx, dirFS, path.Join(target, "file")); err != nil {
		return false, err
	}
	if err := dirFS.Mkdir(ctx, source); err != nil {
		return false, err
	}
	return isRefusal(dirFS.Rename(ctx, source, target))
}

func isRefusal(err error) (bool, error) {
	if errors.Is(err, fs.ErrExist) {
		return true, nil
	}
	return false, err
}
