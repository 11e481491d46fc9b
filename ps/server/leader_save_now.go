package server

import (
	"context"
	"fmt"
	"sync"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

func (l *leader) SaveNow(ctx context.Context, call *wire.Call) (*wire.Result, error) {
	return l.self.runOnce(ctx, call, func(s *session) (*wire.Result, error) {
		started, err := l.startedSessionNamed(s.id)
		if err != nil {
			return nil, err
		}
		release := func() {}
		if s.anySync {
			l.holding.Lock()
			release = sync.OnceFunc(func() {
				l.releaseAll(s)
				l.holding.Unlock()
			})
			defer release()
			// Not in the turn: a trainer may need that to reach the end of its step.
			if err := l.pauseAll(started); err != nil {
				return nil, err
			}
		}

		l.turn.Lock()
		defer l.turn.Unlock()
		if err := s.err(); err != nil {
			return nil, err
		}
		_, points := s.barrier.resumePoints()
		number, err := l.captureAndCommit(s, points, release)
		l.interruptAllIfLeft(err)
		return &wire.Result{Number: number}, err
	})
}

// pauseAll holds all servers at the next round that trainers can resume from.
func (l *leader) pauseAll(started *startedSession) error {
	s := started.session
	// The hold must have been set everywhere before it can be lifted, so nothing cancels it.
	round, _, err := l.holdAll(s.storage, &wire.HoldRequest{Session: s.id, Pause: true})
	if err == nil {
		err = l.settleAll(started.pauses, &wire.HoldRequest{Session: s.id, Round: round, Pause: true})
	}
	switch {
	case err == nil:
		return nil
	case s.err() != nil:
		return s.err()
	case started.pauses.Err() != nil:
		return errLeaving
	}
	return fmt.Errorf("waiting for the end of a step: %w", err)
}

func (l *leader) releaseAll(s *session) {
	err := l.eachServer(s.storage, func(ctx context.Context, _ int, m wire.MemberClient) error {
		_, err := m.Release(ctx, &wire.HoldRequest{Session: s.id})
		return err
	})
	if err != nil && s.err() == nil {
		l.interruptAllBecause(wire.Interrupted("a server may still hold its barrier: %v", err))
	}
}
