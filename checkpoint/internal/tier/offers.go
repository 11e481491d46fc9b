package tier

import (
	"context"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// Offers are the Holdings of all tiers, the nearest first.
type Offers []Holdings

// BeginRollback returns what the tiers hold, once nothing is left to upload.
func BeginRollback(ctx context.Context, tiers []Tier) (offers Offers, _ error) {
	for _, t := range tiers {
		held, err := t.BeginRollback(ctx)
		if err != nil {
			return nil, err
		}
		offers = append(offers, held)
	}
	return offers, nil
}

// Copies returns the nearest copy of each save.
func (o Offers) Copies() map[string]chunk.Folder {
	copies := map[string]chunk.Folder{}
	for _, held := range slices.Backward(o) {
		maps.Copy(copies, held.Copies)
	}
	return copies
}

// Unstored returns the saves that the store lacks, in the order in which a load tries them.
func (o Offers) Unstored() (saves []*format.Manifest) {
	for _, held := range o {
		saves = append(saves, held.Unstored...)
	}
	return saves
}

// Shortcut returns the nearest that a tier has, or nil.
func (o Offers) Shortcut(worldSize int) chunk.Shortcut {
	for _, held := range o {
		if held.Shortcut != nil {
			return held.Shortcut(worldSize)
		}
	}
	return nil
}

// RolledBack tells the tiers that a rollback is committed.
func (o Offers) RolledBack(rollback format.Summary) {
	for _, held := range o {
		if held.RolledBack != nil {
			held.RolledBack(rollback)
		}
	}
}
