package ledger

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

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

// Marks are the marks of all checkpoints.
type Marks struct{ byNumber map[int64][]string }

// IsPinned reports whether checkpoint n is exempt from pruning.
func (m Marks) IsPinned(n int64) bool { return slices.Contains(m.byNumber[n], pinMark) }

// IsDamaged reports whether checkpoint n has failed a check.
func (m Marks) IsDamaged(n int64) bool { return slices.Contains(m.byNumber[n], damagedMark) }

func (m Marks) isDoomed(n int64) bool {
	return slices.ContainsFunc(m.byNumber[n], func(what string) bool { return strings.HasPrefix(what, doomedMarkPrefix) })
}

// holders returns the numbers under which checkpoint n has been held.
func (m Marks) holders(n int64) (numbers []int64) {
	for _, what := range m.byNumber[n] {
		text, isHold := strings.CutPrefix(what, heldMarkPrefix)
		if holder, ok := format.ParseNumber(text); ok && isHold {
			numbers = append(numbers, holder)
		}
	}
	return numbers
}

// ReadMarks lists the marks.
func (l Ledger) ReadMarks(ctx context.Context) (Marks, error) {
	entries, err := l.FS.List(ctx, format.MarksDir)
	marks := Marks{map[int64][]string{}}
	for _, entry := range entries {
		if n, what, ok := format.CutNumber(entry.Name); ok {
			marks.byNumber[n] = append(marks.byNumber[n], what)
		}
	}
	return marks, err
}

// MarkDamaged keeps n from taking a good checkpoint's place in retention.
func (l Ledger) MarkDamaged(ctx context.Context, n int64) error {
	return l.touch(ctx, format.MarkPath(n, damagedMark))
}

// MarkRepaired undoes MarkDamaged.
func (l Ledger) MarkRepaired(ctx context.Context, n int64) error {
	return l.Remove(ctx, format.MarkPath(n, damagedMark))
}

// Pin exempts checkpoint n from pruning. Once it has returned nil, not even a prune
// that is already running deletes n.
func (l Ledger) Pin(ctx context.Context, n int64) error {
	if err := fs.Touch(ctx, l.FS, format.MarkPath(n, pinMark)); err != nil {
		return err
	}
	marks, err := l.ReadMarks(ctx)
	if err != nil {
		return err
	}
	if marks.isDoomed(n) {
		return fmt.Errorf("checkpoint %d is pinned, but a prune had already begun to delete it; copy it elsewhere if it is still there", n)
	}
	_, err = l.ReadCheckpoint(ctx, n)
	if errors.Is(err, format.ErrNoCheckpoint) {
		return errors.Join(err, l.Unpin(ctx, n))
	}
	return err
}

// Unpin undoes Pin.
func (l Ledger) Unpin(ctx context.Context, n int64) error {
	return l.FS.Remove(ctx, format.MarkPath(n, pinMark))
}

func (l Ledger) checkNotDoomed(ctx context.Context, n int64) error {
	marks, err := l.ReadMarks(ctx)
	if err == nil && marks.isDoomed(n) {
		return fmt.Errorf("%w numbered %d any more, since a prune has begun to delete it; copy it elsewhere if it is still there", format.ErrNoCheckpoint, n)
	}
	return err
}

func isDiskFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}
