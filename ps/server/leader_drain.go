package server

import (
	"context"
	"slices"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

func (l *leader) Drain(_ context.Context, req *wire.DrainRequest) (*wire.Empty, error) {
	if started, _ := l.sessionState(); started != nil && (req.Session == "" || req.Session == started.session.id) {
		started.stopPauses()
	}
	l.holding.Lock()
	defer l.holding.Unlock()
	l.turn.Lock()
	defer l.turn.Unlock()
	if req.Session != "" {
		if _, err := l.startedSessionNamed(req.Session); err != nil {
			return nil, err
		}
	}
	started, _ := l.sessionState()
	if started == nil {
		return &wire.Empty{}, nil
	}
	defer l.interruptAllBecause(errLeaving)
	s := started.session

	round, unsaved, err := l.holdAll(s.storage, &wire.HoldRequest{Session: s.id})
	if s.hasUnsavedTrainers() {
		l.self.changes.Add(1) // so that this server reports a failure to save them
		unsaved = true
	}
	if err != nil || !unsaved {
		return &wire.Empty{}, err
	}
	if err := l.settleAll(s.storage, &wire.HoldRequest{Session: s.id, Round: round}); err != nil {
		return nil, err
	}
	_, points := s.barrier.resumePoints()
	_, err = l.captureAndCommit(s, points, func() {})
	return &wire.Empty{}, err
}

// hasUnsavedTrainers reports whether a trainer has handed over work that no checkpoint holds.
// A barrier's status alone is none, so that a job that only evaluates saves nothing.
func (s *session) hasUnsavedTrainers() bool {
	_, points := s.barrier.resumePoints()
	return !slices.EqualFunc(points, s.savedPoints, func(now, saved resumePoint) bool {
		return now.state == nil && !now.isReported || now.isSame(saved)
	})
}

// holdAll returns the furthest round that a server has ended. Servers are at most one apart.
func (l *leader) holdAll(ctx context.Context, req *wire.HoldRequest) (round int64, unsaved bool, err error) {
	holds := make([]*wire.HoldReply, len(l.members))
	err = l.eachServer(ctx, func(ctx context.Context, i int, m wire.MemberClient) (err error) {
		holds[i], err = m.Hold(ctx, req)
		return err
	})
	for _, hold := range holds {
		round = max(round, hold.GetRound())
	}
	return round, slices.ContainsFunc(holds, (*wire.HoldReply).GetUnsaved), err
}

// settleAll stops all servers at the first round, from req's on, that trainers can resume from.
func (l *leader) settleAll(ctx context.Context, req *wire.HoldRequest) error {
	return l.eachServer(ctx, func(ctx context.Context, _ int, m wire.MemberClient) error {
		_, err := m.Settle(ctx, req)
		return err
	})
}
