package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
)

// LoadCheckpoint restores the parts from the newest checkpoint that verifies, and
// reports the damaged ones it passed in Info.Skipped. On a first run it returns
// ErrNoCheckpoint. Otherwise it is like [Store.Load].
func (s *Saver) LoadCheckpoint(ctx context.Context, parts ...Part) (Info, error) {
	return s.LoadNumber(ctx, Newest, parts...)
}

// LoadNumber is LoadCheckpoint for one checkpoint, with no fallback.
func (s *Saver) LoadNumber(ctx context.Context, number int64, parts ...Part) (Info, error) {
	s.turn.Lock()
	defer s.turn.Unlock()
	if s.closed {
		return Info{}, errClosed
	}
	op := s.commits.Begin() // whatever happens, to stay in step with other ranks
	s.previous, s.mayAdopt = nil, false
	if err := s.waitUntilRunning(ctx, 0); err != nil {
		return Info{}, err
	}
	if err := checkParts(parts); err != nil {
		return Info{}, collective.Agree(ctx, op, err)
	}
	stage := stageParts(parts, s.group.Rank, s.group.WorldSize)
	return loader{store: s.store, op: op, stage: stage, cache: s.cache, marksDamage: true}.load(ctx, number)
}

// Load restores the given parts, which need not be all that were saved, from one
// checkpoint, without writing to the store. For Newest it falls back past damaged
// checkpoints; a number never falls back. If it fails, live state is unchanged,
// unless a part has opted to load in place.
func (s Store) Load(ctx context.Context, number int64, parts ...Part) (Info, error) {
	if err := checkParts(parts); err != nil {
		return Info{}, err
	}
	return loader{store: s, op: collective.Alone(), stage: stageParts(parts, 0, 1)}.load(ctx, number)
}

// A loader is one rank's side of a load.
type loader struct {
	store Store
	op    *collective.Operation
	stage stager
	cache *tier.Cache
	// marksDamage is set for writers, whose prunes must not count on a bad checkpoint.
	marksDamage bool
}

// A failedLoad is a checkpoint that turned out to have missing or wrong bytes.
type failedLoad struct {
	number int64
	err    error
}

// load tries one candidate after another, until one loads or fails for another
// reason than damage.
func (l loader) load(ctx context.Context, number int64) (Info, error) {
	var damaged []failedLoad
	var last failedLoad
	for {
		next, err := collective.Decide(ctx, l.op, struct{}{}, nil, func([]struct{}) (candidate, error) {
			return l.pickCandidate(ctx, number, last, damaged)
		})
		if err != nil {
			return Info{}, err
		}
		if next.LastDamaged {
			damaged = append(damaged, last)
		}
		if next.Number == 0 {
			return Info{}, cmp.Or(errors.Join(damageAbove(0, damaged)...), l.store.errEmpty())
		}
		if next.LastDamaged {
			l.store.logger().Warn("skipping a damaged checkpoint", "number", last.number, "error", last.err)
		}

		info, err := l.loadCandidate(ctx, next)
		if err == nil {
			info.Skipped = damageAbove(info.Number, damaged) // a newer one may have been committed meanwhile
			return info, nil
		}
		last = failedLoad{next.Number, fmt.Errorf("load checkpoint %d: %w", next.Number, err)}
		if !errors.Is(err, ErrCorrupt) {
			// An older checkpoint would only hide this failure.
			return Info{}, last.err
		}
	}
}

func damageAbove(n int64, damaged []failedLoad) (damage []error) {
	for _, failed := range damaged {
		if failed.number > n {
			damage = append(damage, failed.err)
		}
	}
	return damage
}

// A candidate is the checkpoint that rank 0 tells all ranks to try next.
type candidate struct {
	// Number is 0 if there is none left.
	Number int64 `json:"Next"`
	// LastDamaged says that the previous candidate failed by damage, not by a prune.
	LastDamaged bool

	slot ledger.Slot // only rank 0 has read it
}

func (l loader) pickCandidate(ctx context.Context, number int64, last failedLoad, damaged []failedLoad) (next candidate, err error) {
	var skip []int64
	for _, failed := range damaged {
		skip = append(skip, failed.number)
	}
	if last.err != nil {
		// Files also go missing when a checkpoint is pruned under its reader.
		again, err := l.store.ledger().ReadSlot(ctx, last.number)
		if err != nil {
			return next, err
		}
		next.LastDamaged = again.IsCheckpoint()
	}
	if next.LastDamaged {
		skip = append(skip, last.number)
		if l.marksDamage {
			l.store.markDamaged(ctx, last.number)
		}
	}
	if number == Newest {
		next.slot, err = l.store.ledger().ReadNewest(ctx, skip)
	} else if !next.LastDamaged {
		next.slot, err = l.store.ledger().ReadCheckpoint(ctx, number)
	}
	next.Number = next.slot.Number
	return next, err
}

// loadCandidate makes a checkpoint live on all ranks or on none.
func (l loader) loadCandidate(ctx context.Context, next candidate) (Info, error) {
	var staged stagedParts
	c, err := l.openCandidate(ctx, next)
	if err == nil {
		staged, err = l.stage(ctx, c)
	}
	err = collective.Agree(ctx, l.op, err)
	if err == nil {
		err = collective.Agree(ctx, l.op, staged.overwrite(ctx))
	}
	if err != nil {
		staged.discard()
		return Info{}, err
	}
	staged.apply()
	return c.Info, nil
}

func (l loader) openCandidate(ctx context.Context, next candidate) (c *Checkpoint, err error) {
	slot := next.slot
	if !slot.IsCheckpoint() {
		slot, err = l.store.ledger().ReadSlot(ctx, next.Number)
		if err != nil {
			return nil, err
		}
	}
	if !slot.IsCheckpoint() {
		return nil, format.Corruptf("%s is missing", format.CheckpointDir(next.Number))
	}
	var copies map[string]chunk.Folder
	if l.cache != nil {
		copies, err = l.cache.Folders(ctx)
		if err != nil {
			return nil, err
		}
	}
	return l.store.openSlot(ctx, slot, copies)
}
