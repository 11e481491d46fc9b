package ledger

import (
	"context"
	"errors"
	"math"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

// maxProbes is the most numbers that are tried one by one, to save listing the root.
const maxProbes = 64

// ReadNewest returns the highest checkpoint that is neither in skip nor abandoned, or
// the zero Slot.
func (s Slots) ReadNewest(ctx context.Context, skip []int64) (Slot, error) {
	return s.findHighest(ctx, skip, Slot.IsCheckpoint)
}

// ReadHead is ReadNewest, but stops at a rollback and returns that.
func (s Slots) ReadHead(ctx context.Context, skip []int64) (Slot, error) {
	return s.findHighest(ctx, skip, Slot.isCommitted)
}

func (s Slots) findHighest(ctx context.Context, skip []int64, isWanted func(Slot) bool) (Slot, error) {
	numbers, err := s.listFolders(ctx)
	if err != nil {
		return Slot{}, err
	}
	return s.findHighestAbove(ctx, 0, numbers, skip, isWanted)
}

// HasAbove reports whether a checkpoint above n is not abandoned. No prune can hide one from it.
func (s Slots) HasAbove(ctx context.Context, n int64) (bool, error) {
	numbers, err := s.listAbove(ctx, n)
	if err != nil {
		return false, err
	}
	newest, err := s.findHighestAbove(ctx, n, numbers, nil, Slot.IsCheckpoint)
	return newest.Number != 0, err
}

// findHighestAbove starts from numbers, a listing of what is above floor.
func (s Slots) findHighestAbove(ctx context.Context, floor int64, numbers, skip []int64, isWanted func(Slot) bool) (Slot, error) {
	var lastNumbers []int64
	for lastPick := int64(-1); ; {
		var pick Slot
		passedOver := false
		candidates := slices.DeleteFunc(slices.Clone(numbers), func(n int64) bool { return slices.Contains(skip, n) })
		err := s.walkDown(ctx, candidates, func(slot Slot) (goOn bool) {
			if isWanted(slot) {
				pick = slot
			}
			passedOver = passedOver || !slot.isCommitted()
			return pick.Number == 0
		})
		if err != nil || pick.Number != 0 && !passedOver {
			return pick, err
		}
		// What was passed over may have been pruned in favour of something newer. So believe
		// the result only once it repeats, with no new number from before the first walk until after the second.
		above, err := s.listAbove(ctx, max(floor, pick.Number))
		if err != nil {
			return Slot{}, err
		}
		latest := union(numbers, above)
		if pick.Number == lastPick && slices.Equal(latest, lastNumbers) {
			return pick, nil
		}
		lastPick, lastNumbers, numbers = pick.Number, numbers, latest
	}
}

// walkDown reads numbers from the highest down, leaving out those that a rollback
// abandons, until visit returns false.
func (s Slots) walkDown(ctx context.Context, numbers []int64, visit func(Slot) (goOn bool)) error {
	ceiling := int64(math.MaxInt64)
	for _, n := range slices.Backward(numbers) {
		if n > ceiling {
			continue
		}
		slot, err := s.Read(ctx, n)
		if err != nil || !visit(slot) {
			return err
		}
		if slot.Rollback != nil {
			ceiling = slot.Rollback.RollbackTo
		}
	}
	return nil
}

// listAbove returns numbers that include every committed one above n. While n is
// recent they are simply all up to the highest claim, which needs no listing of the root.
func (s Slots) listAbove(ctx context.Context, n int64) ([]int64, error) {
	claims, err := s.listClaims(ctx)
	if err != nil {
		return nil, err
	}
	highest := last(claims)
	if n > 0 && n <= highest && highest-n <= maxProbes {
		// A checkpoint that was copied in has no claim.
		hasUnclaimed, err := fs.Exists(ctx, s.tree.FS, format.CheckpointDir(highest+1))
		if !hasUnclaimed {
			return numbersBetween(n+1, highest), err
		}
	}
	folders, err := s.listFolders(ctx)
	return slices.DeleteFunc(folders, func(folder int64) bool { return folder <= n }), err
}

func numbersBetween(low, high int64) (numbers []int64) {
	for n := low; n <= high; n++ {
		numbers = append(numbers, n)
	}
	return numbers
}

// ReadAbove passes visit the checkpoints above n that are not abandoned. It goes from
// the highest down, so one that is committed meanwhile cannot be missed below a later one.
func (s Slots) ReadAbove(ctx context.Context, n int64, visit func(Slot)) error {
	numbers, err := s.listAbove(ctx, n)
	if err == nil && last(numbers) > n+1 && s.tree.HasRename() {
		numbers, err = s.fillGaps(ctx, n, numbers)
	}
	if err != nil {
		return err
	}
	return s.walkDown(ctx, numbers, func(slot Slot) bool {
		if slot.IsCheckpoint() {
			visit(slot)
		}
		return true
	})
}

// fillGaps adds the folders between n and the highest of numbers. A disk lists in no order, so
// one listing may show a later commit and not an earlier one. Listing the root also makes
// NFS forget the failed lookups that could hide one.
func (s Slots) fillGaps(ctx context.Context, n int64, numbers []int64) ([]int64, error) {
	folders, err := s.listFolders(ctx)
	between := slices.DeleteFunc(folders, func(folder int64) bool { return folder <= n || folder > last(numbers) })
	return union(numbers, between), err
}

type glance int

const (
	seenNothing glance = iota
	seenOnlyData
	seenTombstone
	seenCommitted
)

// glanceAt tells what n holds by its manifest's size, which only a tombstone's can equal.
func (s Slots) glanceAt(ctx context.Context, n int64) (glance, error) {
	entry, err := s.tree.FS.Stat(ctx, format.ManifestPath(n))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		if hasFolder, err := fs.IsDir(ctx, s.tree.FS, format.CheckpointDir(n)); !hasFolder {
			return seenNothing, err
		}
		return seenOnlyData, nil
	case entry.Size == int64(len(format.Tombstone)):
		return seenTombstone, err
	}
	return seenCommitted, err
}
