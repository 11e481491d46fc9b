package ledger

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/internal/parallel"
)

// CheckPresent returns ErrCorrupt if an object that m needs is missing or has the
// wrong size. It reads no data.
func (l Ledger) CheckPresent(ctx context.Context, m *format.Manifest) error {
	needed := neededObjects{}
	if err := needed.addShares(ctx, l, m, m.Shares); err != nil {
		return err
	}
	names := slices.Sorted(maps.Keys(needed))
	err := parallel.Each(ctx, parallelReads, len(names), func(ctx context.Context, i int) error {
		entry, err := l.FS.Stat(ctx, names[i])
		return format.CheckStat(names[i], needed[names[i]], entry, err)
	})
	if err != nil {
		return fmt.Errorf("check checkpoint %d: %w", m.Number, err)
	}
	return nil
}

// CheckNumberPresent is CheckPresent for a committed checkpoint. If a prune takes
// that meanwhile, the error is ErrNoCheckpoint.
func (l Ledger) CheckNumberPresent(ctx context.Context, n int64) error {
	slot, err := l.ReadCheckpoint(ctx, n)
	if err != nil || slot.Unreadable != nil {
		return errors.Join(err, slot.Unreadable)
	}
	err = l.CheckPresent(ctx, slot.Manifest)
	if errors.Is(err, format.ErrCorrupt) {
		if _, gone := l.ReadCheckpoint(ctx, n); gone != nil {
			return gone
		}
	}
	return err
}

// neededObjects maps each object's name to its size.
type neededObjects map[string]int64

// addShares adds the objects of some of m's shares, and of the bases of those.
func (needed neededObjects) addShares(ctx context.Context, l Ledger, m *format.Manifest, shares []format.Share) error {
	deltasByBase := map[string][]format.Share{}
	for _, share := range shares {
		for _, file := range share.Files {
			needed.addFile(m, file)
		}
		if share.Base != "" {
			deltasByBase[share.Base] = append(deltasByBase[share.Base], share)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(deltasByBase)) {
		base, err := l.ReadAncestor(ctx, m, id)
		if err != nil {
			return err
		}
		baseShares, err := findBases(base, deltasByBase[id])
		if err != nil {
			return err
		}
		if err := needed.addShares(ctx, l, base, baseShares); err != nil {
			return err
		}
	}
	return nil
}

func (needed neededObjects) addFile(m *format.Manifest, file format.File) {
	needed[path.Join(format.CheckpointDir(m.Number), file.Path)] = file.Size
	for _, source := range file.Sources() {
		name := path.Join(format.CheckpointDir(m.NumberOf(source.UUID)), source.Path)
		if _, listed := needed[name]; !listed {
			needed[name] = format.AnySize
		}
	}
}

// findBases returns the share of base that each delta builds on.
func findBases(base *format.Manifest, deltas []format.Share) ([]format.Share, error) {
	type key struct {
		part string
		rank int
	}
	byKey := make(map[key]format.Share, len(base.Shares))
	for _, share := range base.Shares {
		byKey[key{share.Part, share.Rank}] = share
	}
	var shares []format.Share
	for _, delta := range deltas {
		share, ok := byKey[key{delta.Part, delta.Rank}]
		if !ok {
			return nil, format.Corruptf("%s lacks the base of part %q", format.CheckpointDir(base.Number), delta.Part)
		}
		shares = append(shares, share)
	}
	return shares, nil
}
