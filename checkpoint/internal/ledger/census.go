package ledger

import (
	"context"
	"errors"
	"os"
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
	Unsealed []int64

	ledger  Ledger
	highest int64
	sealed  []int64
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
	for _, n := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(inUse.claims, inUse.folders)))) {
		if _, hasFolder := slices.BinarySearch(inUse.folders, n); hasFolder && options.IsKnown(n) {
			c.Checkpoints = append(c.Checkpoints, n)
		} else {
			unknown = append(unknown, n)
		}
	}

	var recording sync.Mutex
	err = parallel.Each(ctx, parallelReads, len(unknown), func(ctx context.Context, i int) error {
		n, read := unknown[i], l.sealUnlessCommitted
		if n == c.highest || options.DryRun {
			read = l.ReadSlot
		}
		slot, err := read(ctx, n)
		recording.Lock()
		defer recording.Unlock()
		switch {
		case errors.Is(slot.Unreadable, format.ErrIncompatible):
			return slot.Unreadable
		case isDiskFull(err):
			c.Unsealed = append(c.Unsealed, n)
		case err != nil:
			return err
		case slot.sealed:
			c.sealed = append(c.sealed, n)
		case slot.IsCheckpoint():
			c.Checkpoints = append(c.Checkpoints, n)
			options.Visit(slot)
		}
		return nil
	})
	slices.Sort(c.Checkpoints)
	slices.Sort(c.Unsealed)
	slices.Sort(c.sealed)
	return c, err
}

// Delete makes a checkpoint vanish in one step before its data goes, so that a
// crash never looks like damage. It leaves one that has just been pinned.
func (c *Census) Delete(ctx context.Context, n int64) (pinned bool, err error) {
	l := c.ledger
	pinned, err = l.doomUnlessPinned(ctx, n)
	if pinned || err != nil {
		return pinned, err
	}
	c.Checkpoints = slices.DeleteFunc(c.Checkpoints, func(other int64) bool { return other == n })
	if !l.hasRename() {
		if err := l.Remove(ctx, format.ManifestPath(n)); err != nil {
			return false, err
		}
	}
	err = l.Discard(ctx, format.CheckpointDir(n))
	if errors.Is(err, os.ErrPermission) {
		// Another user's files stay in the trash, where Sweep reports them.
		if stillThere, statErr := fs.Exists(ctx, l.FS, format.CheckpointDir(n)); !stillThere {
			return false, statErr
		}
	}
	return false, err
}
