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
// missing or damaged.
//
// The checkpoints that came after it are abandoned: no load falls back to them, and they
// count toward no keep rule. Until a prune deletes them, they can be rolled back to.
func (s Store) Rollback(ctx context.Context, number int64, options RollbackOptions) (RolledBack, error) {
	ctx = s.watchRetries(ctx)
	slot, err := s.readNumberOrNewest(ctx, number)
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

func (s Store) fenceWriter(ctx context.Context) (*Saver, error) {
	return Open(ctx, s.FS, Options{Logger: s.Logger, Events: s.Events})
}

func (s Store) checkRollbackTarget(ctx context.Context, number int64, options RollbackOptions) error {
	if options.SkipVerify {
		return s.ledger().CheckNumberPresent(ctx, number)
	}
	damage, err := s.Verify(ctx, number)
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
func (s *Saver) Rollback(ctx context.Context, number int64, parts ...Part) (Info, error) {
	began := time.Now()
	release, err := s.takeTurn(ctx)
	if err != nil {
		s.missedSaves.Add(1)
		return Info{}, err
	}
	defer release()
	if s.closed {
		return Info{}, errClosed
	}
	ctx, end := s.store.begin(ctx)
	defer end()
	info, err := s.rollBack(ctx, number, parts)
	if errors.Is(err, ErrFenced) {
		s.fenced.Store(true)
	}
	s.store.emit(newEvent(EventRollback, began, Info{Number: info.Number, Status: info.Status}, err))
	if err != nil {
		return Info{}, fmt.Errorf("roll back: %w", err)
	}
	return info, nil
}

func (s *Saver) rollBack(ctx context.Context, number int64, parts []Part) (Info, error) {
	// Like a save it uses up a number whatever happens, to stay in step with other ranks.
	op, draft := s.commits.Begin(), s.draftReceipt(trainstatus.Status{})
	s.next++
	s.previous, s.mayAdopt = nil, false

	notReady := cmp.Or(s.store.checkLoadable(parts), s.waitUntilQuiet(ctx))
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
	l := loader{store: s.store, op: op, stage: stageParts(parts, s.group.Rank, s.group.WorldSize)}
	l.beforeApply = func(ctx context.Context) error { return s.commitRollback(ctx, op, rollback) }
	if s.uploader != nil {
		l.copies, _ = s.uploader.cache.Folders(ctx) // they only make the load faster
	}
	return l.loadCandidate(ctx, candidate{Number: target})
}

// waitUntilQuiet returns nil once nothing is left to write or upload.
func (s *Saver) waitUntilQuiet(ctx context.Context) error {
	if err := s.waitUntilWritten(ctx); err != nil || s.uploader == nil {
		return err
	}
	return s.uploader.waitUntilStopped(ctx)
}

// claimAndHold runs on rank 0, and returns the number of the target.
func (s *Saver) claimAndHold(ctx context.Context, claim, number int64) (int64, error) {
	target, err := s.store.readNumberOrNewest(ctx, number)
	if err != nil {
		return 0, err
	}
	if err := s.claimThrough(ctx, claim); err != nil {
		return 0, err
	}
	if err := s.ledger.Hold(ctx, target.Number, claim); err != nil {
		return 0, err
	}
	return target.Number, s.ledger.CheckNumberPresent(ctx, target.Number)
}

func (s *Saver) commitRollback(ctx context.Context, op *collective.Operation, rollback *format.Manifest) error {
	_, err := collective.Decide(ctx, op, struct{}{}, nil, func([]struct{}) (struct{}, error) {
		return struct{}{}, s.ledger.CommitRollback(ctx, s.owner, rollback)
	})
	if err != nil {
		return s.abandon(ctx, rollback, s.explainFailedCommit(ctx, err, nil))
	}
	// What was lost before the rollback is abandoned anyway.
	s.inherited = nil
	if s.uploader != nil {
		s.uploader.recordCommit(s.store.describe(rollback))
	}
	return nil
}
