package server

import (
	"context"
	"slices"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

func (l *leader) Drain(_ context.Context, req *wire.DrainRequest) (*wire.Empty, error) {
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
	defer l.interruptAll()
	s := started.session

	// Servers are at most one round apart. All stop at the first round, from the
	// furthest on, that trainers can resume from.
	holds := make([]*wire.HoldReply, len(l.members))
	err := l.eachServer(s.storage, func(ctx context.Context, i int, m wire.MemberClient) (err error) {
		holds[i], err = m.Hold(ctx, &wire.HoldRequest{Session: s.id})
		return err
	})
	if err != nil || !slices.ContainsFunc(holds, (*wire.HoldReply).GetUnsaved) {
		return &wire.Empty{}, err
	}
	settle := &wire.HoldRequest{Session: s.id}
	for _, hold := range holds {
		settle.Round = max(settle.Round, hold.Round)
	}
	err = l.eachServer(s.storage, func(ctx context.Context, _ int, m wire.MemberClient) error {
		_, err := m.Settle(ctx, settle)
		return err
	})
	if err != nil {
		return nil, err
	}
	_, statuses := s.barrier.lastRound()
	_, err = l.captureAndCommit(s, statuses, make(chan struct{}))
	return &wire.Empty{}, err
}
