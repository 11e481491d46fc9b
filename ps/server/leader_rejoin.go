package server

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

func (l *leader) Rejoin(ctx context.Context, req *wire.JoinRequest) (*wire.Session, error) {
	if err := l.checkJoin(req); err != nil {
		return nil, err
	}
	if l.self.opts.job().AnySync() {
		return nil, wire.Refuse(errors.New("a job with a sync table cannot be rejoined: call Load on every trainer"))
	}
	if req.Client == "" {
		return nil, wire.Refuse(errors.New("the request names no client"))
	}
	started, gathering := l.sessionState()
	var err error
	switch {
	case gathering:
		started, err = l.gather(ctx, &joiner{trainer: req.Trainer, anyNumber: true})
	case started == nil || l.probe(ctx, started) > sessionUnheard:
		started, err = l.renewSession(ctx, started, true)
	}
	if err != nil {
		return nil, err
	}
	if err := l.takeOver(ctx, started.session, req.Trainer, req.Client); err != nil {
		return nil, err
	}
	l.self.opts.Logger.Info("rejoined", "trainer", req.Trainer)
	return started.reply(req.Trainer), nil
}

// takeOver gives a rank to client on every server. The last client may have died when only
// some had ended a round, so the others are brought level.
func (l *leader) takeOver(ctx context.Context, s *session, trainer uint32, client string) error {
	ctx, cancel := context.WithTimeout(ctx, l.self.opts.Timeout)
	defer cancel()
	furthest := &wire.TakeOverReply{}
	replies := make([]*wire.TakeOverReply, len(l.members))
	for range 2 {
		err := l.eachServer(ctx, func(ctx context.Context, i int, m wire.MemberClient) (err error) {
			call := &wire.Call{Session: s.id, Server: uint32(i), Trainer: trainer, Client: client}
			req := &wire.TakeOverRequest{Call: call, Round: furthest.Round, Status: furthest.Status, LacksState: furthest.LacksState}
			replies[i], err = m.TakeOver(ctx, req, grpc.WaitForReady(true))
			return err
		})
		if err != nil {
			return err
		}
		furthest = slices.MaxFunc(replies, func(a, b *wire.TakeOverReply) int { return int(a.Round - b.Round) })
	}
	return nil
}

// keepFinished tells every server of the trainers that had finished at the checkpoint.
func (l *leader) keepFinished(ctx context.Context, s *session, points []resumePoint) error {
	return l.eachServer(ctx, func(ctx context.Context, i int, m wire.MemberClient) error {
		for trainer, point := range points {
			if !point.finished || s.anySync {
				continue
			}
			call := &wire.Call{Session: s.id, Server: uint32(i), Trainer: uint32(trainer)}
			if _, err := m.TakeOver(ctx, &wire.TakeOverRequest{Call: call, Finished: true}); err != nil {
				return err
			}
		}
		return nil
	})
}

func (m *member) TakeOver(_ context.Context, req *wire.TakeOverRequest) (*wire.TakeOverReply, error) {
	s, err := m.sessionOf(req.Call)
	if err != nil {
		return nil, err
	}
	if err := s.err(); err != nil {
		return nil, err
	}
	s.noteCall(req.Call.Trainer, 0)
	return s.barrier.takeOver(req)
}

// A sessionHealth is what the servers that answer say of a session.
type sessionHealth int

const (
	sessionRunning     sessionHealth = iota
	sessionUnheard                   // a server does not answer
	sessionInterrupted               // it refuses trainers, but can still be saved
	sessionLost                      // a server has restarted, so nothing can be saved
)

// probe takes no silence for a loss: only an answer can justify a rollback.
func (l *leader) probe(ctx context.Context, started *startedSession) sessionHealth {
	return slices.Max(l.probeEach(ctx, started))
}

func (l *leader) probeEach(ctx context.Context, started *startedSession) []sessionHealth {
	health := make([]sessionHealth, len(l.members))
	_ = l.eachServer(ctx, func(ctx context.Context, i int, m wire.MemberClient) error {
		status, err := m.Status(ctx, &wire.Empty{})
		switch {
		case err != nil:
			health[i] = sessionUnheard
		case status.Session != started.session.id:
			health[i] = sessionLost
		case status.State == stateInterrupted:
			health[i] = sessionInterrupted
		}
		return nil
	})
	return health
}

// renewSession begins the session after old, unless that has been done or old still runs.
// A trainer's call saves a session that is only interrupted, and anyone else's leaves it be.
func (l *leader) renewSession(ctx context.Context, old *startedSession, forTrainer bool) (*startedSession, error) {
	l.turn.Lock()
	defer l.turn.Unlock()
	started, gathering := l.sessionState()
	switch {
	case gathering:
		return nil, errGathering
	case started != old:
		return started, nil
	case old == nil:
		return l.beginSession(l.life, 0, false)
	}
	each := l.probeEach(ctx, old)
	health := slices.Max(each)
	if health <= sessionUnheard || health == sessionInterrupted && !forTrainer {
		return old, nil
	}
	if health == sessionInterrupted {
		if silent := slices.Index(each, sessionUnheard); silent >= 0 {
			return nil, wire.Interrupted("server %d does not answer", silent)
		}
		if err := l.saveInterrupted(old.session); err != nil {
			return nil, err
		}
	}
	return l.beginSession(l.life, 0, false)
}

// saveInterrupted returns nil once s has nothing left to lose: it is saved, or can never be.
func (l *leader) saveInterrupted(s *session) error {
	l.interruptAll()
	_, points := s.barrier.resumePoints()
	_, err := l.captureAndCommit(s, points, func() {})
	if err != nil && !errors.Is(err, wire.ErrInterrupted) {
		return fmt.Errorf("the job's changes could not be saved; rejoin again, or load to give them up: %w", err)
	}
	if err != nil {
		l.self.opts.Logger.Warn("going back to the last checkpoint", "error", err)
	}
	return nil
}
