package ledger

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/parallel"
)

// A Census is a root at the start of a prune. The fate of every number below the
// highest is final, so a plan made from it cannot miss a checkpoint that needs an
// older one. The prune then calls Delete, newest first, and last Sweep.
type Census struct {
	// Checkpoints are the committed numbers, in ascending order.
	Checkpoints []int64
	// Unsealed numbers could not be sealed for lack of room, and may yet commit.
	Unsealed  []int64
	Rollbacks Rollbacks

	ledger         Ledger
	highest        int64
	isHighestFinal bool
	sealed         []int64
	// isPartial means that older checkpoints were not looked at.
	isPartial bool
	// refusals are the removals that were not permitted.
	refusals []error
}

// CensusOptions configure [Ledger.TakeCensus].
type CensusOptions struct {
	// DryRun seals nothing.
	DryRun bool
	// Highest, if set, is the writer's own number. With a higher one in use the census
	// fails with ErrFenced, so that a writer never prunes its successor's checkpoints.
	Highest int64
	// IsKnown reports that an earlier census found n committed, which saves reading it.
	IsKnown func(n int64) bool
	// Visit is given each other checkpoint, one at a time and in no order.
	Visit func(Slot)
}

// TakeCensus seals every number below the highest that has no manifest. A manifest
// of a newer format fails it, since there is no telling what that needs.
func (l Ledger) TakeCensus(ctx context.Context, options CensusOptions) (*Census, error) {
	inUse, err := l.listNumbersHeld(ctx)
	if err != nil {
		return nil, err
	}
	if options.Highest > 0 && inUse.highest() > options.Highest {
		return nil, format.ErrFenced
	}
	c := &Census{ledger: l, highest: inUse.highest()}
	var unknown []int64
	for _, n := range union(inUse.claims, inUse.folders) {
		if _, hasFolder := slices.BinarySearch(inUse.folders, n); hasFolder && options.IsKnown(n) {
			c.Checkpoints = append(c.Checkpoints, n)
			c.isHighestFinal = n == c.highest
		} else {
			unknown = append(unknown, n)
		}
	}
	return c, c.examine(ctx, unknown, options)
}

// examine records what each of the numbers holds, after sealing it if need be.
func (c *Census) examine(ctx context.Context, numbers []int64, options CensusOptions) error {
	var recording sync.Mutex
	err := parallel.Each(ctx, parallelReads, len(numbers), func(ctx context.Context, i int) error {
		n, read := numbers[i], c.ledger.sealUnlessCommitted
		if n == c.highest || options.DryRun {
			read = c.ledger.ReadSlot
		}
		slot, err := read(ctx, n)
		recording.Lock()
		defer recording.Unlock()
		if n == c.highest {
			c.isHighestFinal = slot.isFinal()
		}
		switch {
		case errors.Is(slot.Unreadable, format.ErrIncompatible):
			return slot.Unreadable
		case isDiskFull(err):
			c.Unsealed = append(c.Unsealed, n)
		case err != nil:
			return err
		case slot.sealed:
			c.sealed = append(c.sealed, n)
		case slot.Rollback != nil:
			c.Rollbacks = c.Rollbacks.With(n, slot.Rollback.RollbackTo)
		case slot.IsCheckpoint():
			c.Checkpoints = append(c.Checkpoints, n)
			options.Visit(slot)
		}
		return nil
	})
	slices.Sort(c.Checkpoints)
	slices.Sort(c.Unsealed)
	slices.Sort(c.sealed)
	return err
}

// TakeRecentCensus is TakeCensus for a writer that has just committed highest, and
// will only sweep. So that its cost does not grow with the root's age, it looks no
// further down than the second checkpoint before that one.
func (l Ledger) TakeRecentCensus(ctx context.Context, highest int64) (*Census, error) {
	options := CensusOptions{Highest: highest, IsKnown: func(int64) bool { return false }, Visit: func(Slot) {}}
	claims, err := l.listClaims(ctx)
	if err != nil {
		return nil, err
	}
	if last(claims) != highest {
		return nil, format.ErrFenced
	}
	c := &Census{ledger: l, highest: highest, isPartial: true, Checkpoints: []int64{highest}}
	unfinished := claims[:len(claims)-1]
	for n := c.highest - 1; n > 0 && len(c.Checkpoints) < 3; n-- {
		if c.highest-n > maxProbes {
			return l.TakeCensus(ctx, options)
		}
		isCheckpoint, isInUse, err := l.glanceAt(ctx, n)
		switch {
		case err != nil:
			return nil, err
		case isCheckpoint:
			c.Checkpoints = append(c.Checkpoints, n)
		case isInUse:
			unfinished = union(unfinished, []int64{n})
		}
	}
	unfinished = slices.DeleteFunc(unfinished, func(n int64) bool { return slices.Contains(c.Checkpoints, n) })
	return c, c.examine(ctx, unfinished, options)
}

// glanceAt tells what n holds by its manifest's size, which only a tombstone's can equal.
func (l Ledger) glanceAt(ctx context.Context, n int64) (isCheckpoint, isInUse bool, err error) {
	entry, err := l.FS.Stat(ctx, format.ManifestPath(n))
	if errors.Is(err, fs.ErrNotExist) {
		isInUse, err = fs.IsDir(ctx, l.FS, format.CheckpointDir(n))
		return false, isInUse, err
	}
	return entry.Size != int64(len(format.Tombstone)), true, err
}
