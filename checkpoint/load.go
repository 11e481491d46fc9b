package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/memory"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/health"
)

// LoadCheckpoint restores the parts from the newest checkpoint that verifies and has not
// diverged, and reports those that it passed in Info.Skipped. On a first run it returns
// ErrNoCheckpoint. Otherwise it is like [Store.Load].
func (s *Saver) LoadCheckpoint(ctx context.Context, parts ...Part) (Info, error) {
	return s.LoadNumber(ctx, Newest, parts...)
}

// LoadNumber is LoadCheckpoint for one checkpoint, with no fallback.
func (s *Saver) LoadNumber(ctx context.Context, number int64, parts ...Part) (_ Info, err error) {
	release, err := s.takeTurn(ctx)
	if err != nil {
		s.missedLoads.Add(1)
		return Info{}, err
	}
	defer release()
	if s.closed {
		return Info{}, errClosed
	}
	ctx, end := s.begin(ctx)
	defer end(&err)
	op := s.writer.BeginCall() // whatever happens, to stay in step with other ranks
	s.previous, s.mayAdopt = nil, false
	if err := cmp.Or(s.memory.Settle(ctx), s.waitUntilWritten(ctx)); err != nil {
		return Info{}, err
	}
	if err := s.store.checkLoadable(parts); err != nil {
		return Info{}, collective.Agree(ctx, op, err)
	}
	l := loader{store: s.store, op: op, stage: stageParts(parts, s.writer.Group.Rank, s.writer.Group.WorldSize), writer: &s.writer.Ledger, memory: s.memory}
	info, err := s.store.timeLoad(ctx, number, func(ctx context.Context, number int64) (Info, error) { return l.loadNearest(ctx, s.tiers, number) })
	if err == nil {
		s.history.StartFrom(info.verdict())
		s.memory.ForgetDivergence()
	}
	if number == Newest && (err == nil || errors.Is(err, ErrNoCheckpoint)) {
		info.Skipped = append(s.lostSavesAfter(info), info.Skipped...)
	}
	return info, err
}

// lostSavesAfter describes the acknowledged saves that a load passed because they never reached the store.
func (s *Saver) lostSavesAfter(loaded Info) (lost []error) {
	isFromMemory := loaded.Number == 0 && loaded.Source != ""
	for _, t := range s.tiers {
		lag := t.Lag()
		if isFromMemory && lag.LastStep <= loaded.Status.Step {
			continue
		}
		if err := lag.ErrAbove(loaded.Number); err != nil {
			s.store.logger().Warn("skipping a save that is lost", "error", err)
			lost = append(lost, err)
		}
	}
	if loaded.Number < s.first {
		lost = append(lost, s.inherited...)
	}
	return lost
}

// Load restores the given parts, which need not be all that were saved, from one
// checkpoint, without writing to the store. For Newest it falls back past damaged
// and diverged checkpoints; a number never falls back. If it fails, live state is unchanged,
// unless a part has opted to load in place.
func (s Store) Load(ctx context.Context, number int64, parts ...Part) (Info, error) {
	if err := s.checkLoadable(parts); err != nil {
		return Info{}, err
	}
	ctx = s.watchRetries(ctx)
	return s.timeLoad(ctx, number, loader{store: s, op: collective.Alone(), stage: stageParts(parts, 0, 1)}.load)
}

// timeLoad runs load, and makes an event of it.
func (s Store) timeLoad(ctx context.Context, number int64, load func(context.Context, int64) (Info, error)) (Info, error) {
	began := time.Now()
	info, err := load(ctx, number)
	if number != Newest || !errors.Is(err, ErrNoCheckpoint) {
		s.emit(newEvent(EventLoad, began, info, err))
	}
	return info, err
}

// A loader is one rank's side of a load.
type loader struct {
	store Store
	op    *collective.Operation
	stage stager
	// held is what the tiers offer to read before the store.
	held tier.Offers
	// writer is set for a Saver, which marks damage so that its prunes do not count on it.
	writer *ledger.Ledger
	memory *memory.Memory
	// beforeApply, if set, is a collective step that can still fail the load.
	beforeApply func(context.Context) error
}

// A failedLoad is a checkpoint that turned out to have missing or wrong bytes, or to have diverged.
type failedLoad struct {
	slot ledger.Slot // only rank 0 has more than its number
	err  error
}

// loadNearest tries the memory, the saves that only the tiers hold, and then those of the store.
func (l loader) loadNearest(ctx context.Context, tiers []tier.Tier, number int64) (Info, error) {
	for _, t := range tiers {
		held, err := t.BeginLoad(ctx, l.op)
		if err != nil {
			return Info{}, err
		}
		if held.Release != nil {
			defer held.Release()
		}
		l.held = append(l.held, held)
	}
	if number != Newest || l.memory == nil {
		return l.loadDurable(ctx, number)
	}
	info, lost, err := l.loadFromMemory(ctx)
	if err != nil || info.Source != "" {
		return info, err
	}
	info, err = l.loadDurable(ctx, number)
	// A failed load may have left the state in part overwritten, which must not pass for a first run.
	if errors.Is(err, ErrNoCheckpoint) && errors.Is(lost, format.ErrOverwritten) {
		return Info{}, lost
	}
	if lost != nil {
		info.Skipped = append([]error{lost}, info.Skipped...)
	}
	return info, err
}

func (l loader) loadDurable(ctx context.Context, number int64) (Info, error) {
	var damage []error
	for _, m := range l.held.Unstored() {
		if number != Newest && number != m.Number {
			continue
		}
		if number == Newest && m.Health.Is(health.Diverged) {
			damage = append(damage, l.store.passDiverged(l.store.describe(m.Summarize())))
			continue
		}
		c, err := l.store.openManifest(ctx, m, l.held, l.held.Unstored())
		info, err := l.restore(ctx, c, err)
		if err == nil {
			info.Uploading, info.Skipped = true, damage
			return info, nil
		}
		err = fmt.Errorf("load checkpoint %d from the cache: %w", m.Number, err)
		if number != Newest || !errors.Is(err, ErrCorrupt) {
			return Info{}, err
		}
		damage = append(damage, err)
		l.store.emit(Event{Kind: EventFallback, Number: m.Number, Err: err})
	}
	info, err := l.load(ctx, number)
	if errors.Is(err, ErrNoCheckpoint) && len(damage) > 0 {
		return Info{}, errors.Join(damage...)
	}
	info.Skipped = append(damage, info.Skipped...)
	return info, err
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
		for _, info := range next.Diverged {
			damaged = append(damaged, failedLoad{ledger.Slot{Number: info.Number}, l.store.passDiverged(info)})
		}
		if next.Number == 0 {
			return Info{}, cmp.Or(errors.Join(damageAbove(0, damaged)...), l.store.errEmpty())
		}
		if next.LastDamaged {
			l.store.logger().Warn("skipping a damaged checkpoint", "number", last.slot.Number, "error", last.err)
			l.store.emit(Event{Kind: EventFallback, Number: last.slot.Number, Err: last.err})
		}

		info, err := l.loadCandidate(ctx, next)
		if err == nil {
			info.Skipped = damageAbove(info.Number, damaged) // a newer one may have been committed meanwhile
			return info, nil
		}
		next.slot.Number = next.Number
		last = failedLoad{next.slot, fmt.Errorf("load checkpoint %d: %w", next.Number, err)}
		if !errors.Is(err, ErrCorrupt) {
			// An older checkpoint would only hide this failure.
			return Info{}, last.err
		}
	}
}

func damageAbove(n int64, damaged []failedLoad) (damage []error) {
	for _, failed := range damaged {
		if failed.slot.Number > n {
			damage = append(damage, failed.err)
		}
	}
	return damage
}

// A candidate is the checkpoint that rank 0 tells all ranks to try next.
type candidate struct {
	// Number is 0 if there is none left.
	Number int64
	// LastDamaged says that the previous candidate failed by damage, not by a prune.
	LastDamaged bool
	// Diverged are the checkpoints that rank 0 has passed on the way.
	Diverged []Info `json:",omitempty"`

	slot ledger.Slot // only rank 0 has read it
}

func (l loader) pickCandidate(ctx context.Context, number int64, last failedLoad, damaged []failedLoad) (next candidate, err error) {
	var skip []int64
	for _, failed := range damaged {
		skip = append(skip, failed.slot.Number)
	}
	if last.err != nil {
		// Files also go missing when a checkpoint is pruned under its reader.
		again, err := l.store.ledger().Slots.Read(ctx, last.slot.Number)
		if err != nil {
			return next, err
		}
		next.LastDamaged = again.IsSameCheckpoint(last.slot)
	}
	if next.LastDamaged {
		skip = append(skip, last.slot.Number)
		if l.writer != nil {
			l.store.markDamaged(ctx, *l.writer, last.slot.Number)
		}
	}
	if number == Newest {
		next.slot, next.Diverged, err = l.store.readNewestUndiverged(ctx, skip)
	} else if !next.LastDamaged {
		next.slot, err = l.store.ledger().Slots.ReadCheckpoint(ctx, number)
	}
	if err == nil && next.slot.Number == 0 && l.writer != nil {
		// A root that has gone away, as with its mount, must not pass for a first run.
		err = l.writer.Tree.CheckSameRoot(ctx)
	}
	next.Number = next.slot.Number
	return next, err
}

// loadCandidate makes a checkpoint live on all ranks or on none.
func (l loader) loadCandidate(ctx context.Context, next candidate) (Info, error) {
	c, err := l.openCandidate(ctx, next)
	return l.restore(ctx, c, err)
}

// restore takes c, unless it could not be opened, through the three phases of a load: stage,
// overwrite (which may fail) and apply (which cannot). All ranks end a phase before any begins the next.
func (l loader) restore(ctx context.Context, c *Checkpoint, err error) (Info, error) {
	var staged stagedParts
	if err == nil {
		staged, err = l.stage(ctx, c)
	}
	anyOverwrites, err := collective.Decide(ctx, l.op, staged.overwrites(), err, func(overwrites []bool) (bool, error) {
		return slices.Contains(overwrites, true), nil
	})
	if err == nil && anyOverwrites {
		err = format.Overwritten(collective.Agree(ctx, l.op, staged.overwrite(ctx)))
	}
	if err == nil && l.beforeApply != nil {
		err = l.beforeApply(ctx)
	}
	if err != nil {
		staged.discard()
		return Info{}, err
	}
	staged.apply()
	c.Info.Source = "store"
	if _, isCached := l.held.Copies()[c.Info.UUID]; isCached {
		c.Info.Source = "cache"
	}
	return c.Info, nil
}

func (l loader) openCandidate(ctx context.Context, next candidate) (c *Checkpoint, err error) {
	slot := next.slot
	if !slot.IsCheckpoint() {
		slot, err = l.store.ledger().Slots.ReadExpected(ctx, next.Number)
		if err != nil {
			return nil, err
		}
	}
	if !slot.IsCheckpoint() {
		return nil, format.Corruptf("%s is missing", format.CheckpointDir(next.Number))
	}
	return l.store.openSlot(ctx, slot, l.held)
}
