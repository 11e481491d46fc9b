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
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/trainstatus"
)

// A rollback claims the next number, holds its target against running prunes, checks that
// target, and commits a manifest that names it. This file tells those steps in order.

// RollbackOptions configure [Store.Rollback].
type RollbackOptions struct {
	// DryRun only says what would be abandoned, and writes nothing.
	DryRun bool
	// SkipVerify trusts the checkpoint without reading it, if its files are there.
	SkipVerify bool
}

// RolledBack is the result of [Store.Rollback].
type RolledBack struct {
	// To is the checkpoint that a restart now resumes from.
	To Info
	// Abandoned are those that this rollback has abandoned, oldest first. A rollback to
	// the last of them undoes it.
	Abandoned []Info
}

// Rollback makes every later load of the Newest start from checkpoint number. It is atomic
// and durable, copies no data, and fences the root's writer unless the checkpoint is
// missing, damaged or being pruned. If it fails, restarts resume from where they did before.
//
// The checkpoints that came after it are abandoned: no load falls back to them, and they
// count toward no keep rule. Until a prune deletes them, they can be rolled back to.
// Here Newest is the newest that has not diverged.
func (s Store) Rollback(ctx context.Context, number int64, options RollbackOptions) (RolledBack, error) {
	ctx = s.watchRetries(ctx)
	slot, err := s.readRollbackTarget(ctx, number)
	if err != nil {
		return RolledBack{}, err
	}
	number = slot.Number
	if err := s.checkRollbackTarget(ctx, number, options); err != nil {
		return RolledBack{}, fmt.Errorf("roll back to checkpoint %d: %w", number, err)
	}
	if options.DryRun {
		return s.planRollback(ctx, number)
	}
	saver, err := s.fenceWriter(ctx)
	if err != nil {
		return RolledBack{}, err
	}
	defer saver.Close() // it has nothing in the background
	result, err := s.planRollback(ctx, number)
	if err != nil {
		return RolledBack{}, err
	}
	_, err = saver.Rollback(ctx, number)
	return result, err
}

// fenceWriter knows of no tiers, and so leaves the saves in the writer's cache and memory for a restart to recover.
func (s Store) fenceWriter(ctx context.Context) (*Saver, error) {
	return Open(ctx, s.FS, Options{Logger: s.Logger, Events: s.Events, tiers: []tier.Kind{}, LeaveMemory: true})
}

func (s Store) checkRollbackTarget(ctx context.Context, number int64, options RollbackOptions) error {
	if err := s.ledger().Marks.CheckNotDoomed(ctx, number); err != nil {
		return err
	}
	if options.SkipVerify {
		return s.ledger().Objects.CheckNumberPresent(ctx, number)
	}
	_, damage, err := s.readAllBytes(ctx, number)
	return cmp.Or(err, errors.Join(damage...))
}

func (s Store) planRollback(ctx context.Context, number int64) (result RolledBack, err error) {
	infos, rollbacks, err := s.list(ctx)
	if err != nil {
		return result, err
	}
	rollbacks = rollbacks.With(format.MaxNumber, number)
	for _, info := range infos {
		wasAbandoned := info.Abandoned
		info.Abandoned = rollbacks.Abandons(info.Number)
		if info.Number == number {
			result.To = info
		}
		if info.Abandoned && !wasAbandoned {
			result.Abandoned = append(result.Abandoned, info)
		}
	}
	if result.To.Number == 0 {
		return result, fmt.Errorf("%w numbered %d in %s", ErrNoCheckpoint, number, s.FS)
	}
	return result, nil
}

// Rollback is [Store.Rollback] for a running trainer, which stays the writer. It also
// loads the parts from that checkpoint, as LoadNumber does. With a cache it first waits
// for the uploads, so that it can be undone.
//
// If it fails, live state is as after a failed load. The store is as it was too, unless the
// error matches ErrUnknownOutcome. Then call it again.
func (s *Saver) Rollback(ctx context.Context, number int64, parts ...Part) (_ Info, err error) {
	began := time.Now()
	release, err := s.takeTurn(ctx)
	if err != nil {
		s.skipSaves(1)
		return Info{}, err
	}
	defer release()
	if s.closed {
		return Info{}, errClosed
	}
	ctx, end := s.begin(ctx)
	defer end(&err)
	info, err := s.rollBack(ctx, number, parts)
	s.writer.NoteFailure(err)
	s.store.emit(newEvent(EventRollback, began, Info{Number: info.Number, Status: info.Status}, err))
	if err != nil {
		return Info{}, fmt.Errorf("roll back: %w", err)
	}
	s.history.StartFrom(info.verdict())
	return info, nil
}

func (s *Saver) rollBack(ctx context.Context, number int64, parts []Part) (Info, error) {
	// Like a save it uses up a number whatever happens, to stay in step with other ranks.
	save := s.writer.BeginSave(trainstatus.Status{})
	op, draft := save.Op, save.Receipt
	s.writer.Advance()
	s.previous, s.mayAdopt = nil, false

	var held tier.Offers
	err := cmp.Or(s.memory.Settle(ctx), s.waitUntilWritten(ctx))
	if err == nil {
		held, err = tier.BeginRollback(ctx, s.tiers)
	}
	notReady := cmp.Or(s.store.checkLoadable(parts), err)
	target, err := collective.Decide(ctx, op, draft.Number, notReady, func(numbers []int64) (int64, error) {
		if slices.Min(numbers) != slices.Max(numbers) {
			return 0, errors.New("the ranks have not all made the same calls")
		}
		return s.claimAndHold(ctx, draft.Number, number)
	})
	if err != nil {
		return Info{}, err
	}
	rollback := draft.AsRollback(target)
	l := loader{store: s.store, op: op, stage: stageParts(parts, s.writer.Group.Rank, s.writer.Group.WorldSize), held: held}
	l.beforeApply = func(ctx context.Context) error { return s.commitRollback(ctx, op, rollback, held) }
	return l.loadCandidate(ctx, candidate{Number: target})
}

// claimAndHold runs on rank 0, and returns the number of the target.
func (s *Saver) claimAndHold(ctx context.Context, claim, number int64) (int64, error) {
	target, err := s.store.readRollbackTarget(ctx, number)
	if err != nil {
		return 0, err
	}
	if err := s.writer.ClaimThrough(ctx, claim); err != nil {
		return 0, err
	}
	if err := s.writer.Ledger.Marks.Hold(ctx, target.Number, claim); err != nil {
		return 0, err
	}
	return target.Number, s.writer.Ledger.Objects.CheckNumberPresent(ctx, target.Number)
}

func (s *Saver) commitRollback(ctx context.Context, op *collective.Operation, rollback *format.Manifest, held tier.Offers) error {
	_, err := collective.Decide(ctx, op, struct{}{}, nil, func([]struct{}) (struct{}, error) {
		return struct{}{}, s.writer.Ledger.CommitRollback(ctx, s.writer.Owner, rollback)
	})
	if err != nil {
		return s.writer.Abandon(ctx, rollback, s.writer.ExplainFailedCommit(ctx, err, nil))
	}
	// What was lost before the rollback is abandoned anyway.
	s.inherited = nil
	s.writer.NoteCommit(rollback.Number)
	s.memory.ForgetDivergence()
	held.RolledBack(rollback.Summarize())
	return nil
}
