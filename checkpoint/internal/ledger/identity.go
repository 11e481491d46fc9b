package ledger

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

// Numbers start again when a root is emptied, so they cannot tell the new root from
// the old. A random record that the first writer publishes can.

var errEmptied = fmt.Errorf("%w: the root has been emptied since it was opened", format.ErrFenced)

// Identify returns l bound to the root as it is now. It writes nothing, so a root
// that has no identity yet leaves l unbound.
func (l Ledger) Identify(ctx context.Context) (Ledger, error) {
	data, err := l.readSmallFile(ctx, path.Join(format.IdentityDir, format.RecordFile))
	if errors.Is(err, fs.ErrNotExist) {
		return Ledger{FS: l.FS}, nil
	}
	// Hashing the bytes makes even a damaged record an identity.
	return Ledger{FS: l.FS, Root: fmt.Sprintf("%x", format.ChecksumOf(data))}, err
}

// Establish is Identify for a writer: it gives an identity to a root that has none.
func (l Ledger) Establish(ctx context.Context) (Ledger, error) {
	bound, err := l.Identify(ctx)
	if err != nil || bound.Root != "" {
		return bound, err
	}
	publishErr := bound.PublishRecord(ctx, format.NewStageDir(1), format.IdentityDir, map[string]string{"uuid": uuid.NewString()})
	if fs.IsTransient(publishErr) {
		return bound, publishErr
	}
	bound, err = l.Identify(ctx) // a rival's record is as good as ours
	if err == nil && bound.Root == "" {
		err = cmp.Or(publishErr, errEmptied)
	}
	return bound, err
}

// CheckSameRoot returns ErrFenced if the root that l is bound to has gone or been replaced.
func (l Ledger) CheckSameRoot(ctx context.Context) error {
	if l.Root == "" {
		return nil
	}
	now, err := l.Identify(ctx)
	if err == nil && now.Root != l.Root {
		return errEmptied
	}
	return err
}

// Remove deletes a file or tree, unless the name now belongs to another root.
func (l Ledger) Remove(ctx context.Context, name string) error {
	if err := l.CheckSameRoot(ctx); err != nil {
		return err
	}
	return l.FS.Remove(ctx, name)
}

// touch creates an empty file, unless the name now belongs to another root.
func (l Ledger) touch(ctx context.Context, name string) error {
	if err := l.CheckSameRoot(ctx); err != nil {
		return err
	}
	return fs.Touch(ctx, l.FS, name)
}

// Discard removes a folder. Where there is rename it vanishes in one step, so that
// half of it is never taken for damage or published.
func (l Ledger) Discard(ctx context.Context, dir string) error {
	dirFS, ok := l.FS.(fs.DirFS)
	if !ok {
		return l.Remove(ctx, dir)
	}
	if err := l.CheckSameRoot(ctx); err != nil {
		return err
	}
	trash := format.TrashPrefix + uuid.NewString()
	if err := dirFS.Rename(ctx, dir, trash); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return l.FS.Remove(ctx, trash)
}
