package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/health"
)

// A healthHistory follows a Saver's saves since its last load.
type healthHistory struct {
	mu sync.Mutex
	// resumable is the last that has not diverged, and diverged the first after that. Either may be zero.
	resumable, diverged Info
}

func (h *healthHistory) startFrom(loaded Info) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.resumable, h.diverged = Info{}, Info{}
	if loaded.canResume() {
		h.resumable = loaded
	}
}

func (h *healthHistory) resumableStep() int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.resumable.Status.Step
}

// noteHealth tells of a save that is unhealthy. It warns of a finding that is only Minor once.
func (s *Saver) noteHealth(saved Info) {
	h := &s.history
	h.mu.Lock()
	isNews := saved.Health.Is(health.Suspect) || h.resumable.Health.IsWayBackFrom(saved.Health)
	if saved.canResume() {
		h.resumable, h.diverged = saved, Info{}
	} else if h.diverged.Number == 0 {
		h.diverged = saved
	}
	h.mu.Unlock()
	if err := errUnhealthy(saved); err != nil {
		s.store.emit(Event{Kind: EventUnhealthy, Number: saved.Number, Step: saved.Status.Step, Err: err})
		if isNews && s.writer.Group.Rank == 0 {
			s.store.logger().Warn("a checkpoint is saved, but is unhealthy", "error", err)
		}
	}
}

// Diverged returns an error that matches ErrDiverged if the last save that has been written, since
// the last load, holds weights or optimizer state that are not finite. It never waits.
func (s *Saver) Diverged() error {
	h := &s.history
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.diverged.Number == 0:
		return nil
	case h.resumable.Number == 0:
		return fmt.Errorf("%w; this run has no healthy checkpoint", errUnhealthy(h.diverged))
	}
	return fmt.Errorf("%w; the last healthy step is %d, and a restart resumes from there", errUnhealthy(h.diverged), h.resumable.Status.Step)
}

// errUnhealthy returns nil for a healthy checkpoint.
func errUnhealthy(info Info) error {
	switch {
	case info.Health.Is(health.Diverged):
		return fmt.Errorf("%w by step %d (checkpoint %d): %v", ErrDiverged, info.Status.Step, info.Number, info.Health)
	case info.Health.Is(health.Minor):
		return fmt.Errorf("step %d (checkpoint %d) is unhealthy: %v", info.Status.Step, info.Number, info.Health)
	}
	return nil
}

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
	err := fmt.Errorf("%w; to use it all the same, load its number or roll back to it", errUnhealthy(info))
	s.logger().Warn("falling back to the last healthy checkpoint", "error", err)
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
		return slot, errors.Join(errUnhealthy(passed[0]), errors.New("no checkpoint is healthy"))
	}
	return slot, s.errEmpty()
}
