package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/fs"
)

// A mark is an empty file that says something about a checkpoint.
const (
	pinMark     = "pin"
	damagedMark = "damaged"
	// A prune sets a doomed mark and then looks for a pin; Pin does the reverse.
	// So at least one of them sees the other.
	doomedMarkPrefix = "doomed-"
)

type marks map[int64][]string

func (s Store) readMarks(ctx context.Context) (marks, error) {
	entries, err := s.FS.List(ctx, marksDir)
	found := marks{}
	for _, entry := range entries {
		if n, what, ok := leadingNumber(entry.Name); ok {
			found[n] = append(found[n], what)
		}
	}
	return found, err
}

func (m marks) apply(info *Info) {
	info.Pinned = slices.Contains(m[info.Number], pinMark)
	if info.Problem == nil && slices.Contains(m[info.Number], damagedMark) {
		info.Problem = corruptf("%s failed an earlier check", path.Base(info.Path))
	}
}

// markDamaged keeps n from taking a good checkpoint's place in retention.
func (s Store) markDamaged(ctx context.Context, n int64) {
	if err := fs.Touch(ctx, s.FS, markFile(n, damagedMark)); err != nil {
		s.warn("could not mark a damaged checkpoint", "number", n, "error", err)
	}
}

// Pin exempts a checkpoint, and those it reads from, from pruning. Once it has
// returned nil, not even a prune that is already running deletes them.
func (s Store) Pin(ctx context.Context, number int64) error {
	number, _, err := s.find(ctx, number)
	if err != nil {
		return err
	}
	if err := fs.Touch(ctx, s.FS, markFile(number, pinMark)); err != nil {
		return err
	}
	found, err := s.readMarks(ctx)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(found[number], func(what string) bool { return strings.HasPrefix(what, doomedMarkPrefix) }) {
		return fmt.Errorf("checkpoint %d is pinned, but a prune had already begun to delete it; copy it elsewhere if it is still there", number)
	}
	if _, _, err = s.find(ctx, number); errors.Is(err, ErrNoCheckpoint) {
		return errors.Join(err, s.FS.Remove(ctx, markFile(number, pinMark)))
	}
	return err
}

// Unpin undoes Pin. A checkpoint that is not pinned stays as it is.
func (s Store) Unpin(ctx context.Context, number int64) error {
	number, _, err := s.find(ctx, number)
	if err != nil {
		return err
	}
	return s.FS.Remove(ctx, markFile(number, pinMark))
}
