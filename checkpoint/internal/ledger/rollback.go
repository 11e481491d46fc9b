package ledger

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math"
	"path"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// A rollback is committed under a number like a checkpoint, but its manifest only
// names an older checkpoint. A reader who comes down to it goes on from that one, so
// the numbers in between are abandoned. A later rollback can lead back among them.

// An empty file beside the manifest repeats it, in a name that damage cannot change.
const rollbackFilePrefix = "rollback-to-"

// Rollbacks are those of a root, in ascending order.
type Rollbacks []rollback

type rollback struct{ number, to int64 }

// With returns r with a rollback to checkpoint to, made under number.
func (r Rollbacks) With(number, to int64) Rollbacks {
	i, _ := slices.BinarySearchFunc(r, number, func(other rollback, n int64) int { return cmp.Compare(other.number, n) })
	return slices.Insert(slices.Clone(r), i, rollback{number, to})
}

// Below returns those of r that had been made when n was claimed.
func (r Rollbacks) Below(n int64) Rollbacks {
	return slices.DeleteFunc(slices.Clone(r), func(one rollback) bool { return one.number >= n })
}

// Abandons reports whether a reader who comes down from the highest number skips n.
func (r Rollbacks) Abandons(n int64) bool {
	ceiling := int64(math.MaxInt64)
	for _, one := range slices.Backward(r) {
		if n < one.number && one.number <= ceiling {
			ceiling = one.to
		}
	}
	return n > ceiling
}

// CommitRollback is Commit for a rollback whose target is held.
func (l Ledger) CommitRollback(ctx context.Context, owner Owner, m *format.Manifest) error {
	name := rollbackFilePrefix + format.Number(m.RollbackTo) + "." + m.Writer
	if err := l.Tree.CreatePrivate(ctx, path.Join(l.DataDir(m), name), 0, func(io.Writer) error { return nil }); err != nil {
		return err
	}
	return l.Commit(ctx, owner, m)
}

// rescueRollback tells a rollback with a damaged manifest from a damaged checkpoint,
// past which a load would fall back to an abandoned one.
func (s Slots) rescueRollback(ctx context.Context, damaged Slot) (Slot, error) {
	entries, err := s.tree.FS.List(ctx, format.CheckpointDir(damaged.Number))
	if err != nil {
		return Slot{}, err
	}
	for _, entry := range entries {
		text, hasPrefix := strings.CutPrefix(entry.Name, rollbackFilePrefix)
		if to, writer, ok := format.CutNumber(text); ok && hasPrefix && !entry.IsDir && to < damaged.Number {
			return Slot{Number: damaged.Number, Rollback: &format.Manifest{Number: damaged.Number, Writer: writer, RollbackTo: to}}, nil
		}
	}
	return damaged, nil
}

// sweepRollbacks removes those that have nothing left to abandon. One that is above the
// newest checkpoint stays, since it also abandons what earlier writers left in a cache.
func (c *Census) sweepRollbacks(ctx context.Context) error {
	remaining := slices.Concat(c.Checkpoints, c.Unsealed)
	for _, one := range c.Rollbacks {
		isNeeded := slices.ContainsFunc(remaining, func(n int64) bool { return one.to < n && n < one.number })
		if isNeeded || one.number > last(c.Checkpoints) {
			remaining = append(remaining, one.number)
			continue
		}
		if err := c.removeCommitted(ctx, one.number); err != nil {
			return fmt.Errorf("remove rollback %d: %w", one.number, err)
		}
	}
	return nil
}
