package server

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

const (
	// rememberedSaves is how many results stay available to a slow or retrying trainer.
	rememberedSaves = 8
	// settleTimeout is how long a last save waits for trainers to end a step.
	// Schedulers commonly allow 30 seconds between SIGTERM and SIGKILL.
	settleTimeout = 10 * time.Second
)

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
	last, statuses := started.session.barrier.lastRound()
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
		s.number, s.err = l.captureAndCommit(started.session, statuses, s.captured)
		l.interruptAllIfLeft(s.err)
	}()
	return s, nil
}

// captureAndCommit saves the tables as they are now. It closes captured once they may change again.
func (l *leader) captureAndCommit(s *session, statuses [][]byte, captured chan<- struct{}) (number int64, err error) {
	req := &wire.CaptureRequest{Session: s.id, Statuses: statuses}
	err = l.eachServer(s.storage, func(ctx context.Context, _ int, m wire.MemberClient) error {
		_, err := m.Capture(ctx, req)
		return err
	})
	if err != nil {
		l.interruptAll() // some ranks may have begun a save that others never will
		return 0, err
	}
	close(captured)
	err = l.eachServer(s.storage, func(ctx context.Context, i int, m wire.MemberClient) error {
		reply, err := m.Commit(ctx, &wire.CaptureRequest{Session: s.id})
		if i == 0 {
			number = reply.GetNumber()
		}
		return err
	})
	return number, err
}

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

func (l *leader) Export(ctx context.Context, req *wire.TableRequest) (*wire.Result, error) {
	return l.self.runOnce(ctx, req.Call, func(s *session) (*wire.Result, error) {
		l.turn.Lock()
		defer l.turn.Unlock()
		_, statuses := s.barrier.lastRound()
		share := &wire.ExportShareRequest{Session: s.id, Launch: uuid.NewString(), Table: req.Table, Kind: req.ExportKind, Status: statuses[0]}
		result := &wire.Result{}
		err := l.eachServer(s.storage, func(ctx context.Context, i int, m wire.MemberClient) error {
			reply, err := m.ExportShare(ctx, share)
			if i == 0 {
				result.Number = reply.GetNumber()
			}
			return err
		})
		l.interruptAllIfLeft(err)
		return result, err
	})
}
