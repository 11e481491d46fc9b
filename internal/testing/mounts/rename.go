package mounts

import (
	"context"
	"path"
	"strings"

	"github.com/ckpt/ckpt/fs"
)

// RenameInto models hdfs-fuse: a rename onto an existing folder moves the source
// into that folder, and succeeds.
func RenameInto(server fs.DirFS) fs.DirFS { return renameInto{server} }

type renameInto struct{ fs.DirFS }

func (m renameInto) Rename(ctx context.Context, from, to string) error {
	taken, err := fs.IsDir(ctx, m.DirFS, to)
	if err != nil {
		return err
	}
	if taken {
		to = path.Join(to, path.Base(from))
	}
	return m.DirFS.Rename(ctx, from, to)
}

// RenameByFile models s3fs, and gcsfuse on a flat bucket: a folder is renamed one
// file at a time, merges into an existing target and replaces files of the same
// name. Each step is a call to server, so a failure there leaves it half done.
func RenameByFile(server fs.DirFS) fs.DirFS { return renameByFile{server} }

type renameByFile struct{ fs.DirFS }

func (m renameByFile) Rename(ctx context.Context, from, to string) error {
	source, err := m.Stat(ctx, from)
	if err != nil {
		return err
	}
	if !source.IsDir {
		return m.DirFS.Rename(ctx, from, to)
	}
	if err := m.Mkdir(ctx, to); err != nil {
		return err
	}
	err = fs.Walk(ctx, m.DirFS, from, func(name string, entry fs.Entry) error {
		target := to + strings.TrimPrefix(name, from)
		if entry.IsDir {
			return m.Mkdir(ctx, target)
		}
		return m.DirFS.Rename(ctx, name, target)
	})
	if err != nil {
		return err
	}
	return m.Remove(ctx, from)
}
