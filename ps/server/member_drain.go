package server

import (
	"context"
	"time"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

// settleTimeout is how long a last save waits for trainers to end a step.
// Schedulers commonly allow 30 seconds between SIGTERM and SIGKILL.
const settleTimeout = 10 * time.Second

func (m *member) Hold(_ context.Context, req *wire.HoldRequest) (*wire.HoldReply, error) {
	s, err := m.sessionNamed(req.Session)
	if err != nil {
		return nil, err
	}
	reply := &wire.HoldReply{Round: s.barrier.holdAtNextResumable()}
	if !s.anySync && !req.Pause {
		s.interrupt(errLeaving) // any moment will do, and no later push is acknowledged
	}
	return reply, m.withTrainersExcluded(s.id, func(*session) error {
		reply.Unsaved = m.hasUnsavedChanges()
		return nil
	})
}

func (m *member) Settle(ctx context.Context, req *wire.HoldRequest) (*wire.Empty, error) {
	s, err := m.sessionNamed(req.Session)
	if err != nil {
		return nil, err
	}
	if req.Pause {
		ctx, cancel := context.WithTimeout(ctx, m.opts.Timeout)
		defer cancel()
		return &wire.Empty{}, s.barrier.awaitRest(ctx, req.Round)
	}
	if s.anySync {
		ctx, cancel := context.WithTimeout(ctx, min(settleTimeout, m.opts.Timeout))
		defer cancel()
		err = s.barrier.awaitRest(ctx, req.Round)
	}
	s.interrupt(errLeaving)
	return &wire.Empty{}, err
}

func (m *member) Release(_ context.Context, req *wire.HoldRequest) (*wire.Empty, error) {
	s, err := m.sessionNamed(req.Session)
	if err != nil {
		return nil, err
	}
	return &wire.Empty{}, s.barrier.release()
}

func (m *member) Stop(context.Context, *wire.Empty) (*wire.Empty, error) {
	m.leave()
	return &wire.Empty{}, nil
}
