package ledger

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

// A mark is an empty file that says something about a checkpoint.
const (
	pinMark     = "pin"
	damagedMark = "damaged"
	// A held mark names the number under which a rollback to the checkpoint is made.
	heldMarkPrefix = "held-"
	// A prune sets a doomed mark and then looks for a pin, a hold or a new annotation.
	// Whoever adds one of those does the reverse. So at least one of them sees the other.
	doomedMarkPrefix = "doomed-"
)

// A MarkSet holds the marks of all checkpoints.
type MarkSet struct{ byNumber map[int64][]string }

// IsPinned reports whether checkpoint n is exempt from pruning.
func (m MarkSet) IsPinned(n int64) bool { return slices.Contains(m.byNumber[n], pinMark) }

// IsDamaged reports whether checkpoint n has failed a check.
func (m MarkSet) IsDamaged(n int64) bool { return slices.Contains(m.byNumber[n], damagedMark) }

func (m MarkSet) isDoomed(n int64) bool {
	return slices.ContainsFunc(m.byNumber[n], func(what string) bool { return strings.HasPrefix(what, doomedMarkPrefix) })
}

// holders returns the numbers under which checkpoint n has been held.
func (m MarkSet) holders(n int64) (numbers []int64) {
	for _, what := range m.byNumber[n] {
		text, isHold := strings.CutPrefix(what, heldMarkPrefix)
		if holder, ok := format.ParseNumber(text); ok && isHold {
			numbers = append(numbers, holder)
		}
	}
	return numbers
}

// Marks sets and reads the marks of a root.
type Marks struct {
	tree  atomicfs.Tree
	slots Slots
}

// Read lists the marks.
func (m Marks) Read(ctx context.Context) (MarkSet, error) { return readMarks(ctx, m.tree.FS) }

func readMarks(ctx context.Context, root fs.FS) (MarkSet, error) {
	entries, err := root.List(ctx, format.MarksDir)
	marks := MarkSet{map[int64][]string{}}
	for _, entry := range entries {
		if n, what, ok := format.CutNumber(entry.Name); ok {
			marks.byNumber[n] = append(marks.byNumber[n], what)
		}
	}
	return marks, err
}

// SetDamaged keeps n from taking a good checkpoint's place in retention.
func (m Marks) SetDamaged(ctx context.Context, n int64) error {
	return m.tree.Touch(ctx, format.MarkPath(n, damagedMark))
}

// SetRepaired undoes SetDamaged.
func (m Marks) SetRepaired(ctx context.Context, n int64) error {
	return m.tree.Remove(ctx, format.MarkPath(n, damagedMark))
}

// Pin exempts checkpoint n from pruning. Once it has returned nil, not even a prune
// that is already running deletes n.
func (m Marks) Pin(ctx context.Context, n int64) error {
	if err := fs.Touch(ctx, m.tree.FS, format.MarkPath(n, pinMark)); err != nil {
		return err
	}
	marks, err := m.Read(ctx)
	if err != nil {
		return err
	}
	if marks.isDoomed(n) {
		return fmt.Errorf("checkpoint %d is pinned, but a prune had already begun to delete it; copy it elsewhere if it is still there", n)
	}
	_, err = m.slots.ReadCheckpoint(ctx, n)
	if errors.Is(err, format.ErrNoCheckpoint) {
		return errors.Join(err, m.Unpin(ctx, n))
	}
	return err
}

// Unpin undoes Pin.
func (m Marks) Unpin(ctx context.Context, n int64) error {
	return m.tree.FS.Remove(ctx, format.MarkPath(n, pinMark))
}

// CheckNotDoomed returns ErrNoCheckpoint if a prune has begun to delete checkpoint n.
func (m Marks) CheckNotDoomed(ctx context.Context, n int64) error {
	marks, err := m.Read(ctx)
	if err == nil && marks.isDoomed(n) {
		return fmt.Errorf("%w numbered %d any more, since a prune has begun to delete it; copy it elsewhere if it is still there", format.ErrNoCheckpoint, n)
	}
	return err
}

// IsDiskFull reports whether err is for lack of room or quota.
func IsDiskFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

// Hold is the first step of a rollback to checkpoint n, made under the number claimed.
// Once it has returned nil, no prune that planned without that rollback deletes n.
func (m Marks) Hold(ctx context.Context, n, claimed int64) error {
	if err := m.tree.Touch(ctx, format.MarkPath(n, heldMarkPrefix+format.Number(claimed))); err != nil {
		return err
	}
	return m.CheckNotDoomed(ctx, n)
}
