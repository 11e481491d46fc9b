package server

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

// The states of a server and of a trainer, as ps.proto lists them.
const (
	stateIdle        = "idle"
	stateGathering   = "gathering"
	stateLoading     = "loading"
	stateTraining    = "training"
	stateSaving      = "saving"
	stateInterrupted = "interrupted"
	stateFollowing   = "following"

	trainerAbsent   = "absent"
	trainerRunning  = "running"
	trainerWaiting  = "waiting"
	trainerFinished = "finished"
)

func (m *member) Status(context.Context, *wire.Empty) (*wire.ServerStatus, error) {
	return m.status(), nil
}

func (m *member) status() *wire.ServerStatus {
	status, last := m.progress(), m.last.Load()
	status.Tables, status.UnsavedChanges = m.currentTables().stats(), m.changes.Load()-last.changes
	encoded, _ := json.Marshal(last.info.Status) // it has been in a manifest
	status.Checkpoint = &wire.Checkpoint{Number: last.info.Number, Status: encoded}
	if last.info.Number > 0 {
		status.CheckpointUnixNanos = last.info.Time.UnixNano()
	}
	return status
}

// progress is the part of a status that says what the job is doing, and whether it is stuck.
func (m *member) progress() *wire.ServerStatus {
	status := &wire.ServerStatus{Server: uint32(m.opts.Index), State: stateIdle}
	if s := m.session.Load(); s != nil {
		s.describe(status)
	}
	if m.leader != nil {
		m.leader.describe(status)
	}
	if waited := time.Duration(status.WaitedNanos); waited > m.opts.StuckAfter {
		status.Problem = fmt.Sprintf("waiting for trainers %v for %v", status.WaitingFor, rounded(waited))
	}
	return status
}

func (s *session) describe(status *wire.ServerStatus) {
	status.Session, status.State = s.id, stateTraining
	s.barrier.describe(status)
	s.mu.Lock()
	defer s.mu.Unlock()
	for trainer, calls := range s.activity {
		if calls.running == 0 {
			status.Trainers[trainer].SilentNanos = int64(time.Since(calls.last))
		}
	}
	if s.isFenced.Load() {
		status.Problem = "it can no longer save, as another writer has opened its root"
	}
	if err := s.err(); err != nil {
		status.State, status.WaitingFor, status.WaitedNanos = stateInterrupted, nil, 0
		if age := time.Since(s.interruptedAt); !s.interruptedAt.IsZero() && age > s.opts.StuckAfter {
			status.Problem = fmt.Sprintf("no load for %v since %v", rounded(age), err)
		}
	}
}

func (b *barrier) describe(status *wire.ServerStatus) {
	b.mu.Lock()
	defer b.mu.Unlock()
	var waited time.Duration
	for i := range b.seats {
		seat := &b.seats[i]
		trainer := &wire.ServerStatus_Trainer{State: trainerAbsent, Status: seat.status}
		switch {
		case seat.hasFinished():
			trainer.State = trainerFinished
		case seat.arrived != nil:
			trainer.State, waited = trainerWaiting, max(waited, time.Since(seat.arrived.time), 1)
		case seat.enlisted:
			trainer.State = trainerRunning
		}
		status.Trainers = append(status.Trainers, trainer)
	}
	if missing := b.missingTrainers(); waited > 0 && missing != nil {
		status.WaitingFor, status.WaitedNanos = missing, int64(waited)
	}
}

// describe adds what only server 0 knows. It alone judges silence, since a trainer need
// have no keys on another server.
func (l *leader) describe(status *wire.ServerStatus) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.busy == stateLoading:
		status.State, status.Problem = stateLoading, ""
	case l.gathering != nil:
		status.State, status.Problem = stateGathering, ""
		status.WaitingFor, status.WaitedNanos = l.gathering.missing(l.self.opts.Trainers), int64(time.Since(l.gathering.since))
	case status.State != stateTraining:
	case l.busy != "":
		status.State = l.busy
	case time.Since(l.busyUntil) > l.self.opts.StuckAfter:
		var silent []int
		for rank, trainer := range status.Trainers {
			if trainer.State == trainerRunning && time.Duration(trainer.SilentNanos) > l.self.opts.StuckAfter {
				silent = append(silent, rank)
			}
		}
		if silent != nil {
			status.Problem = fmt.Sprintf("trainers %v have been silent for over %v", silent, l.self.opts.StuckAfter)
		}
	}
}

// markBusy excuses the trainers' silence until done is called. The caller holds the turn.
func (l *leader) markBusy(state string) (done func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.busy = state
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.busy, l.busyUntil = "", time.Now()
	}
}

func rounded(d time.Duration) time.Duration {
	if d < time.Second {
		return d.Round(time.Millisecond)
	}
	return d.Round(time.Second)
}
