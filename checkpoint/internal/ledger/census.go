package ledger

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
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
	// bases are the numbers that the checkpoints build on.
	bases []int64
	// isPartial means that older checkpoints were not looked at.
	isPartial bool
	// refusals are the removals that were not permitted.
	refusals []error
}

// CensusOptions configure [TakeCensus].
type CensusOptions struct {
	// DryRun seals nothing.
	DryRun bool
	// Highest, if set, is the writer's own number. With a higher one in use the census
	// fails with ErrFenced, so that a writer never prunes its successor's checkpoints.
	Highest int64
	// Known gives the ancestors of n if an earlier census found it committed, which saves
	// reading it.
	Known func(n int64) (ancestors []int64, isKnown bool)
	// Visit is given each other checkpoint, one at a time and in no order.
	Visit func(Slot)
}

// TakeCensus seals every number below the highest that has no manifest. A manifest
// of a newer format fails it, since there is no telling what that needs.
func TakeCensus(ctx context.Context, l Ledger, options CensusOptions) (*Census, error) {
	inUse, err := l.Slots.listNumbersHeld(ctx)
	if err != nil {
		return nil, err
	}
	if options.Highest > 0 && inUse.highest() > options.Highest {
		return nil, format.ErrFenced
	}
	c := &Census{ledger: l, highest: inUse.highest()}
	var unknown []int64
	for _, n := range union(inUse.claims, inUse.folders) {
		ancestors, isKnown := options.Known(n)
		if _, hasFolder := slices.BinarySearch(inUse.folders, n); hasFolder && isKnown {
			c.bases = append(c.bases, ancestors...)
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
	undecided, err := c.recordEach(ctx, numbers, c.ledger.Slots.Read, options.Visit)
	if err != nil {
		return err
	}
	_, err = c.recordEach(ctx, undecided, func(ctx context.Context, n int64) (Slot, error) {
		switch {
		case !c.ledger.Tree.HasRename() && slices.Contains(c.bases, n):
			// A base was committed, even if it has no witness. Sealed, it would lose its data.
			return slotWithoutManifest(n), nil
		case n == c.highest || options.DryRun:
			return Slot{Number: n}, nil
		}
		return c.ledger.sealUnlessCommitted(ctx, n)
	}, options.Visit)
	slices.Sort(c.Checkpoints)
	slices.Sort(c.Unsealed)
	slices.Sort(c.sealed)
	return err
}

// recordEach returns the numbers that read finds neither committed nor sealed.
func (c *Census) recordEach(ctx context.Context, numbers []int64, read func(context.Context, int64) (Slot, error), visit func(Slot)) (undecided []int64, _ error) {
	var recording sync.Mutex
	var bases []int64
	err := parallel.Each(ctx, parallelReads, len(numbers), func(ctx context.Context, i int) error {
		n := numbers[i]
		slot, err := read(ctx, n)
		recording.Lock()
		defer recording.Unlock()
		if n == c.highest {
			c.isHighestFinal = slot.isFinal()
		}
		switch {
		case errors.Is(slot.Unreadable, format.ErrIncompatible):
			return slot.Unreadable
		case IsDiskFull(err):
			c.Unsealed = append(c.Unsealed, n)
		case err != nil:
			return err
		case slot.sealed:
			c.sealed = append(c.sealed, n)
		case slot.Rollback != nil:
			c.Rollbacks = c.Rollbacks.With(n, slot.Rollback.RollbackTo)
		case slot.IsCheckpoint():
			c.Checkpoints = append(c.Checkpoints, n)
			if slot.Manifest != nil {
				bases = append(bases, slot.Manifest.AncestorNumbers()...)
			}
			visit(slot)
		default:
			undecided = append(undecided, n)
		}
		return nil
	})
	c.bases = append(c.bases, bases...)
	slices.Sort(undecided)
	return undecided, err
}

// TakeRecentCensus is TakeCensus for a writer that has just committed highest, and
// will only sweep. So that its cost does not grow with the root's age, it looks no
// further down than the second checkpoint before that one.
func TakeRecentCensus(ctx context.Context, l Ledger, highest int64) (*Census, error) {
	options := CensusOptions{Highest: highest, Known: func(int64) ([]int64, bool) { return nil, false }, Visit: func(Slot) {}}
	claims, err := l.Slots.listClaims(ctx)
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
			return TakeCensus(ctx, l, options)
		}
		seen, err := l.Slots.glanceAt(ctx, n)
		switch {
		case err != nil:
			return nil, err
		case seen == seenCommitted:
			c.Checkpoints = append(c.Checkpoints, n)
		case seen == seenOnlyData && !slices.Contains(claims, n): // it may be a base that has lost its manifest
			return TakeCensus(ctx, l, options)
		case seen != seenNothing:
			unfinished = union(unfinished, []int64{n})
		}
	}
	unfinished = slices.DeleteFunc(unfinished, func(n int64) bool { return slices.Contains(c.Checkpoints, n) })
	return c, c.examine(ctx, unfinished, options)
}
