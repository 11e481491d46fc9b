package checkpoint

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/ckpt/ckpt/fs"
)

// A launch that has not opened after this long is taken for dead. Being wrong would
// only make it time out.
const abandonedLaunchAge = 24 * time.Hour

// sweep removes what failed saves and finished jobs left behind, so that
// bookkeeping does not grow with restarts.
func (p *pruner) sweep(ctx context.Context) error {
	settled := func(name string) (bool, error) {
		n, _, ok := leadingNumber(name)
		return ok && n < p.highest && !slices.Contains(p.unsettled, n), nil
	}
	gone := func(name string) (bool, error) {
		n, _, ok := leadingNumber(name)
		if !ok || n >= p.highest || slices.ContainsFunc(p.infos, func(info Info) bool { return info.Number == n }) {
			return false, nil
		}
		return !slices.Contains(p.unsettled, n), nil
	}
	trash := func(name string) (bool, error) { return strings.HasPrefix(name, trashPrefix), nil }

	// Stages go before tombstones: then a stale writer has nothing left to publish.
	if err := p.sweepDir(ctx, stagesDir, settled, p.discard); err != nil {
		return err
	}
	if err := p.sweepDir(ctx, claimsDir, settled, p.FS.Remove); err != nil {
		return err
	}
	if err := p.sweepTombstones(ctx); err != nil {
		return err
	}
	if p.hasRename() {
		if err := p.sweepDir(ctx, ".", trash, p.FS.Remove); err != nil {
			return err
		}
	}
	return errors.Join(p.sweepDir(ctx, marksDir, gone, p.FS.Remove), p.sweepLaunches(ctx))
}

func (p *pruner) sweepDir(ctx context.Context, dir string, isLitter func(name string) (bool, error), remove func(context.Context, string) error) error {
	entries, err := p.FS.List(ctx, dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		litter, err := isLitter(entry.Name)
		if litter {
			err = remove(ctx, path.Join(dir, entry.Name))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *pruner) sweepTombstones(ctx context.Context) error {
	for _, n := range p.sealed {
		if !p.hasRename() {
			if err := p.removeData(ctx, n); err != nil {
				return err
			}
		}
		// Above the newest checkpoint, a late commit would become the newest.
		if len(p.infos) > 0 && n < p.infos[len(p.infos)-1].Number {
			if err := p.discard(ctx, checkpointDir(n)); err != nil {
				return err
			}
		}
	}
	return nil
}

// sweepLaunches removes what the ranks of fenced jobs wrote to each other.
func (p *pruner) sweepLaunches(ctx context.Context) error {
	var current *claimRecord
	isBeforeCurrent := func(opened int64) (bool, error) {
		if current == nil {
			owner, err := p.highestOwner(ctx)
			if err != nil {
				return false, ignoreMissing(err)
			}
			current = &owner
		}
		return opened < current.Opened, nil
	}
	err := p.sweepDir(ctx, roundsDir, func(name string) (bool, error) {
		if opened, ok := parseNumber(name); ok {
			return isBeforeCurrent(opened)
		}
		return false, nil
	}, p.FS.Remove)
	if err != nil {
		return err
	}
	return p.sweepDir(ctx, launchesDir, func(name string) (bool, error) {
		joins := path.Join(launchesDir, name, "0", "0")
		var decision message[opening]
		if err := p.readRecord(ctx, path.Join(joins, decisionName), &decision); ignoreMissing(err) != nil {
			return false, err
		} else if opened := decision.Value.Owner.Opened; opened > 0 {
			return isBeforeCurrent(opened)
		}
		entries, err := p.FS.List(ctx, joins)
		if err != nil || len(entries) == 0 {
			return false, err
		}
		var join struct{ Time time.Time }
		err = p.readRecord(ctx, path.Join(joins, entries[0].Name), &join)
		return err == nil && time.Since(join.Time) > abandonedLaunchAge, nil
	}, p.FS.Remove)
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
