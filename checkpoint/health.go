package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/verdict"
	"github.com/ckpt/ckpt/health"
)

func (info Info) verdict() verdict.Verdict {
	return verdict.Verdict{Number: info.Number, Step: info.Status.Step, Health: info.Health}
}

func (s *Saver) noteHealth(saved Info) {
	isNews := s.history.Add(saved.verdict())
	if err := saved.verdict().Err(); err != nil {
		s.store.emit(Event{Kind: EventUnhealthy, Number: saved.Number, Step: saved.Status.Step, Err: err})
		if isNews && s.writer.Group.Rank == 0 {
			s.store.logger().Warn("a checkpoint is saved, but is unhealthy", "error", err)
		}
	}
}

// Diverged returns an error that matches ErrDiverged if the last save that has been written, since
// the last load, holds weights or optimizer state that are not finite. It never waits.
func (s *Saver) Diverged() error { return s.history.Err() }

// RecordHealth stores what a scan has found in a checkpoint whose save recorded nothing.
// Loads, prunes and List then go by that.
func (s Store) RecordHealth(ctx context.Context, number int64, report health.Report) error {
	_, err := s.annotate(ctx, number, format.Annotation{Health: report})
	return err
}

// readNewestUndiverged is ReadNewest, and also returns the diverged checkpoints that it has passed.
// It does take one that a user has just rolled back to.
func (s Store) readNewestUndiverged(ctx context.Context, skip []int64) (_ ledger.Slot, passed []Info, _ error) {
	for skip = slices.Clone(skip); ; {
		slot, err := s.ledger().Slots.ReadNewest(ctx, skip)
		if err != nil || slot.Manifest == nil {
			return slot, passed, err
		}
		infos := []Info{s.describeSlot(slot)}
		if !infos[0].Health.Scanned {
			_, err = s.applyAnnotations(ctx, s.ledger(), infos)
		}
		if err != nil || infos[0].canResume() {
			return slot, passed, err
		}
		head, err := s.ledger().Slots.ReadHead(ctx, nil)
		if err != nil || head.Rollback != nil && head.Rollback.RollbackTo == slot.Number {
			return slot, passed, err
		}
		skip, passed = append(skip, slot.Number), append(passed, infos[0])
	}
}

// passDiverged tells of a checkpoint that a load passes over, and returns why.
func (s Store) passDiverged(info Info) error {
	err := fmt.Errorf("%w; to use it all the same, load its number or roll back to it; to give it up, run `ckpt rm`", info.verdict().Err())
	s.logger().Warn("passing over a diverged checkpoint, for the last healthy one if there is any", "error", err)
	s.emit(Event{Kind: EventFallback, Number: info.Number, Step: info.Status.Step, Err: err})
	return err
}

func (s Store) readRollbackTarget(ctx context.Context, number int64) (ledger.Slot, error) {
	if number != Newest {
		return s.ledger().Slots.ReadCheckpoint(ctx, number)
	}
	slot, passed, err := s.readNewestUndiverged(ctx, nil)
	switch {
	case err != nil || slot.IsCheckpoint():
		return slot, err
	case len(passed) > 0:
		return slot, errors.Join(passed[0].verdict().Err(), errors.New("no checkpoint is healthy"))
	}
	return slot, s.errEmpty()
}
