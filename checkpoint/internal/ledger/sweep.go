package ledger

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

// Sweep removes what failed saves and deleted checkpoints left behind, so that
// bookkeeping does not grow with restarts.
func (c *Census) Sweep(ctx context.Context) error {
	c.sealWithFreedRoom(ctx)
	l := c.ledger

	// Stages go before tombstones: then a stale writer has nothing left to publish.
	if err := c.sweepDir(ctx, format.StagesDir, c.isOfFinalNumber, c.discardStage); err != nil {
		return err
	}
	if err := c.sweepDir(ctx, format.ClaimsDir, c.isOfFinalNumber, l.Tree.Remove); err != nil {
		return err
	}
	if err := c.sweepTombstones(ctx); err != nil {
		return err
	}
	if c.isPartial {
		return errors.Join(c.refusals...)
	}
	if err := c.sweepRollbacks(ctx); err != nil {
		return err
	}
	if err := c.SweepTrash(ctx); err != nil {
		return err
	}
	if err := c.sweepDir(ctx, format.AnnotationsDir, c.isOfGoneCheckpoint, l.Tree.Remove); err != nil {
		return err
	}
	err := c.sweepDir(ctx, format.MarksDir, c.isOfGoneCheckpoint, l.Tree.Remove)
	if err == nil {
		err = fs.AbortUploads(ctx, l.Tree.FS, c.isInFinalFolder)
	}
	return cmp.Or(err, errors.Join(c.refusals...))
}

// SweepTrash removes the folders that a crash left half deleted. Only a store with
// rename has any, and it takes a listing of the root.
func (c *Census) SweepTrash(ctx context.Context) error {
	if !c.ledger.Tree.HasRename() {
		return nil
	}
	return c.sweepDir(ctx, ".", isTrash, c.ledger.Tree.Remove)
}

// discardStage spares the tombstone of a stage that it cannot remove.
func (c *Census) discardStage(ctx context.Context, dir string) error {
	err := c.ledger.Tree.Discard(ctx, dir)
	if err != nil {
		n, _, _ := format.CutNumber(path.Base(dir))
		c.sealed = slices.DeleteFunc(c.sealed, func(other int64) bool { return other == n })
	}
	return err
}

func (c *Census) sealWithFreedRoom(ctx context.Context) {
	var stillUnsealed []int64
	for _, n := range c.Unsealed {
		if slot, _ := c.ledger.sealUnlessCommitted(ctx, n); slot.sealed {
			c.sealed = append(c.sealed, n)
		} else {
			stillUnsealed = append(stillUnsealed, n)
		}
	}
	c.Unsealed = stillUnsealed
}

func (c *Census) isOfFinalNumber(name string) bool {
	n, _, ok := format.CutNumber(name)
	return ok && n < c.highest && !slices.Contains(c.Unsealed, n)
}

// isInFinalFolder reports whether a file is in the folder of a number that is
// committed or sealed, so that nobody needs to finish writing it.
func (c *Census) isInFinalFolder(file string) bool {
	folder, _, _ := strings.Cut(file, "/")
	text, hasPrefix := strings.CutPrefix(folder, format.CheckpointPrefix)
	n, ok := format.ParseNumber(text)
	return hasPrefix && ok && n < c.highest && !slices.Contains(c.Unsealed, n)
}

func (c *Census) isOfGoneCheckpoint(name string) bool {
	n, _, _ := format.CutNumber(name)
	_, isCheckpoint := slices.BinarySearch(c.Checkpoints, n)
	return c.isOfFinalNumber(name) && !isCheckpoint
}

func isTrash(name string) bool { return strings.HasPrefix(name, format.TrashPrefix) }

func (c *Census) sweepDir(ctx context.Context, dir string, isLitter func(name string) bool, remove func(context.Context, string) error) error {
	entries, err := c.ledger.Tree.FS.List(ctx, dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if !isLitter(entry.Name) {
			continue
		}
		if err := c.deferRefusal(remove(ctx, path.Join(dir, entry.Name))); err != nil {
			return err
		}
	}
	return nil
}

// deferRefusal lets a sweep go on past another user's files, and report them at the end.
func (c *Census) deferRefusal(err error) error {
	if errors.Is(err, os.ErrPermission) {
		c.refusals = append(c.refusals, err)
		return nil
	}
	return err
}

func (c *Census) sweepTombstones(ctx context.Context) error {
	l := c.ledger
	for _, n := range c.sealed {
		if !l.Tree.HasRename() {
			if err := l.removeData(ctx, n); err != nil {
				return err
			}
		}
		// Above the newest checkpoint, a late commit would become the newest.
		if n < last(c.Checkpoints) {
			if err := c.deferRefusal(l.Tree.Discard(ctx, format.CheckpointDir(n))); err != nil {
				return err
			}
		}
	}
	return nil
}
