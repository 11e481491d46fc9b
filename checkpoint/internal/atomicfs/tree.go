// Package atomicfs makes small folders appear and vanish in one step, on any store. The
// commit protocol, the ranks' messages and the cache all build on that.
package atomicfs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

// A Tree is a store, or a local folder, in which records are published and removed.
type Tree struct {
	FS fs.FS
	// Identity, if set, binds the Tree to one root. Numbers start again when a root is emptied,
	// so only a random record can tell the new root from the old. Once the root has another
	// identity, or none, calls that would remove or touch a file return ErrEmptied.
	Identity string
}

// HasRename is false for an object store.
func (t Tree) HasRename() bool {
	_, ok := t.FS.(fs.DirFS)
	return ok
}

// ErrEmptied is an ErrFenced for a root that has lost its identity.
var ErrEmptied = fmt.Errorf("%w: the root has been emptied since it was opened", format.ErrFenced)

// Identify returns the Tree bound to the root as it is now. It writes nothing, so a root
// that has no identity yet leaves it unbound.
func (t Tree) Identify(ctx context.Context) (Tree, error) {
	data, err := t.ReadSmallFile(ctx, path.Join(format.IdentityDir, format.RecordFile))
	if errors.Is(err, fs.ErrNotExist) {
		return Tree{FS: t.FS}, nil
	}
	// Hashing the bytes makes even a damaged record an identity.
	return Tree{FS: t.FS, Identity: fmt.Sprintf("%x", format.ChecksumOf(data))}, err
}

// Establish is Identify for a writer: it gives an identity to a root that has none.
func (t Tree) Establish(ctx context.Context) (Tree, error) {
	bound, err := t.Identify(ctx)
	if err != nil || bound.Identity != "" {
		return bound, err
	}
	publishErr := bound.PublishRecord(ctx, format.NewStageDir(1), format.IdentityDir, map[string]string{"uuid": uuid.NewString()}, nil)
	if fs.IsTransient(publishErr) {
		return bound, publishErr
	}
	bound, err = t.Identify(ctx) // a rival's record is as good as ours
	if err == nil && bound.Identity == "" {
		err = cmp.Or(publishErr, ErrEmptied)
	}
	return bound, err
}

// CheckSameRoot returns ErrFenced if the root that the Tree is bound to has gone or been replaced.
func (t Tree) CheckSameRoot(ctx context.Context) error {
	if t.Identity == "" {
		return nil
	}
	now, err := t.Identify(ctx)
	if err == nil && now.Identity != t.Identity {
		return ErrEmptied
	}
	return err
}

// Remove deletes a file or tree, unless the name now belongs to another root.
func (t Tree) Remove(ctx context.Context, name string) error {
	if err := t.CheckSameRoot(ctx); err != nil {
		return err
	}
	return t.removeWithProgress(ctx, name)
}

// Touch creates an empty file, unless the name now belongs to another root.
func (t Tree) Touch(ctx context.Context, name string) error {
	if err := t.CheckSameRoot(ctx); err != nil {
		return err
	}
	return fs.Touch(ctx, t.FS, name)
}

// Discard removes a folder. Where there is rename it vanishes in one step, so that
// half of it is never taken for damage or published.
func (t Tree) Discard(ctx context.Context, dir string) error {
	dirFS, ok := t.FS.(fs.DirFS)
	if !ok {
		return t.Remove(ctx, dir)
	}
	if err := t.CheckSameRoot(ctx); err != nil {
		return err
	}
	trash := format.TrashPrefix + uuid.NewString()
	if err := dirFS.Rename(ctx, dir, trash); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return t.removeWithProgress(ctx, trash)
}
