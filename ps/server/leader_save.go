package server

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// rememberedSaves is how many results stay available to a slow or retrying trainer.
const rememberedSaves = 8

// A roundSave is one checkpoint that all trainers have asked for.
type roundSave struct {
	round    int64
	captured chan struct{} // closed only on success
	done     chan struct{}
	number   int64
	err      error
}

func (l *leader) Save(ctx context.Context, req *wire.SaveRequest) (*wire.Checkpoint, error) {
	started, err := l.startedSessionNamed(req.Session)
	if err != nil {
		return nil, err
	}
	s, err := l.findOrStartSave(started, req.Round)
	if err != nil {
		return nil, err
	}
	captured := s.captured
	if req.Commit {
		captured = nil
	}
	select {
	case <-captured:
		return &wire.Checkpoint{}, nil
	case <-s.done:
		return &wire.Checkpoint{Number: s.number}, s.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// findOrStartSave finds the save of a round, or starts it.
func (l *leader) findOrStartSave(started *startedSession, round int64) (*roundSave, error) {
	last, points := started.session.barrier.resumePoints()
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.IndexFunc(started.saves, func(s *roundSave) bool { return s.round == round }); i >= 0 {
		return started.saves[i], nil
	}
	if round != last {
		return nil, wire.Refuse(fmt.Errorf("round %d is over", round))
	}
	s := &roundSave{round: round, captured: make(chan struct{}), done: make(chan struct{})}
	started.saves = append(started.saves[max(len(started.saves)-rememberedSaves, 0):], s)
	go func() {
		defer close(s.done)
		l.turn.Lock()
		defer l.turn.Unlock()
		// Waiting for the turn can outlast the session, or a trainer's patience.
		s.err = started.session.err()
		if s.err != nil {
			return
		}
		s.number, s.err = l.captureAndCommit(started.session, points, func() { close(s.captured) })
		l.interruptAllIfLeft(s.err)
	}()
	return s, nil
}

// captureAndCommit saves the tables as they are now. It calls captured once they may change again.
func (l *leader) captureAndCommit(s *session, points []resumePoint, captured func()) (number int64, err error) {
	defer l.markBusy(stateSaving)()
	if err := l.captureAll(s, points); err != nil {
		// Some ranks may have begun a save that others never will. A lone server whose disk has
		// failed the capture is as it was, and need not give up its unsaved changes.
		if len(l.members) > 1 || errors.Is(err, checkpoint.ErrFenced) {
			l.interruptAllBecause(wire.Interrupted("a save could not begin: %v", err))
		}
		return 0, err
	}
	captured()
	err = l.eachServer(s.storage, func(ctx context.Context, i int, m wire.MemberClient) error {
		reply, err := m.Commit(ctx, &wire.CaptureRequest{Session: s.id})
		if i == 0 {
			number = reply.GetNumber()
		}
		return err
	})
	if err == nil {
		s.savedPoints = points
	}
	return number, err
}

func (l *leader) captureAll(s *session, points []resumePoint) error {
	s.wholeChange.Lock()
	defer s.wholeChange.Unlock()
	if s.torn != nil {
		return s.torn
	}
	parts, err := trainerParts(points)
	if err != nil {
		return err
	}
	s.trainerParts.Store(&parts)
	req := &wire.CaptureRequest{Session: s.id}
	for _, point := range points {
		req.Statuses = append(req.Statuses, point.status)
	}
	return l.eachServer(s.storage, func(ctx context.Context, _ int, m wire.MemberClient) error {
		_, err := m.Capture(ctx, req)
		return err
	})
}
