package tier

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
)

// Check divides kinds into those that this rank's options use, and the others.
func Check(ctx context.Context, kinds []Kind) (used, unused []Kind, failure error) {
	for _, kind := range kinds {
		isUsed, err := kind.Check(ctx)
		failure = cmp.Or(failure, err)
		if isUsed {
			used = append(used, kind)
		} else {
			unused = append(unused, kind)
		}
	}
	return used, unused, failure
}

// Names returns what a rank tells rank 0 of the kinds that it uses.
func Names(kinds []Kind) (names []string) {
	for _, kind := range kinds {
		names = append(names, kind.String())
	}
	return names
}

// CheckSame refuses ranks whose Names differ.
func CheckSame(byRank [][]string) error {
	for rank, names := range byRank {
		for _, name := range slices.Concat(byRank[0], names) {
			if slices.Contains(byRank[0], name) != slices.Contains(names, name) {
				return fmt.Errorf("either all ranks need %s or none, but ranks 0 and %d differ", name, rank)
			}
		}
	}
	return nil
}

// GiveUp describes what earlier writers left in the kinds of tier that a new owner does not use.
func GiveUp(ctx context.Context, unused []Kind, root ledger.Ledger, owner ledger.Owner) (lost []string, _ error) {
	for _, kind := range unused {
		lostThere, err := kind.GiveUp(ctx, root, owner)
		if err != nil {
			return nil, err
		}
		lost = append(lost, lostThere...)
	}
	return lost, nil
}

// Admit returns the nearest tier that takes the next save, or nil if none does.
func Admit(ctx context.Context, tiers []Tier, save, base *commit.Save) (Tier, error) {
	var failure error
	for _, t := range tiers {
		takes, err := t.Admit(ctx, save, base)
		failure = cmp.Or(failure, err)
		if takes {
			return t, failure
		}
	}
	return nil, failure
}
