package ledger

import (
	"context"
	"errors"
	"os"
	"slices"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

// A Reprieve is what has happened to a checkpoint since the census, and saves it.
type Reprieve string

// The reprieves, as a prune reports them.
const (
	Pinned    Reprieve = "pinned"
	Held      Reprieve = "being rolled back to"
	Annotated Reprieve = "newly annotated"
)

// Delete removes a checkpoint, unless it returns a Reprieve. annotations is what the
// decision went by, or nil if they played no part.
func (c *Census) Delete(ctx context.Context, checkpoint format.Ancestor, annotations AnnotationIndex) (Reprieve, error) {
	l, n := c.ledger, checkpoint.Number
	doomed := format.MarkPath(n, doomedMarkPrefix+uuid.NewString())
	if err := fs.Touch(ctx, l.Tree.FS, doomed); err != nil && !IsDiskFull(err) {
		return "", err
	}
	reprieve, err := c.findReprieve(ctx, checkpoint, annotations)
	if reprieve != "" || err != nil {
		ctx, cancel := atomicfs.AfterFailure(ctx, err)
		defer cancel()
		return reprieve, errors.Join(err, l.Tree.FS.Remove(ctx, doomed))
	}
	c.Checkpoints = slices.DeleteFunc(c.Checkpoints, func(other int64) bool { return other == n })
	return "", c.removeCommitted(ctx, n)
}

func (c *Census) findReprieve(ctx context.Context, checkpoint format.Ancestor, annotations AnnotationIndex) (Reprieve, error) {
	marks, err := c.ledger.Marks.Read(ctx)
	switch {
	case err != nil:
		return "", err
	case marks.IsPinned(checkpoint.Number):
		return Pinned, nil
	case slices.ContainsFunc(marks.holders(checkpoint.Number), c.isUndecided):
		return Held, nil
	case annotations == nil:
		return "", nil
	}
	isAnnotated, err := c.ledger.Annotations.hasNew(ctx, checkpoint, annotations)
	if isAnnotated {
		return Annotated, nil
	}
	return "", err
}

// isUndecided reports whether n may have been committed without the census knowing.
func (c *Census) isUndecided(n int64) bool {
	return n > c.highest || n == c.highest && !c.isHighestFinal || slices.Contains(c.Unsealed, n)
}

// removeCommitted makes a number's manifest vanish before or with its data, so that a
// crash never looks like damage.
func (c *Census) removeCommitted(ctx context.Context, n int64) error {
	l := c.ledger
	l.Slots.memory.forget(format.ManifestPath(n))
	if !l.Tree.HasRename() {
		if err := l.Tree.Remove(ctx, format.ManifestPath(n)); err != nil {
			return err
		}
	}
	err := l.Tree.Discard(ctx, format.CheckpointDir(n))
	if errors.Is(err, os.ErrPermission) {
		// Another user's files stay in the trash, where Sweep reports them.
		if stillThere, statErr := fs.Exists(ctx, l.Tree.FS, format.CheckpointDir(n)); !stillThere {
			return statErr
		}
	}
	return err
}
