package server

import (
	"context"
	"errors"
	"slices"

	"github.com/google/uuid"
	"google.golang.org/grpc"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A startedSession is a session as the leader knows it.
type startedSession struct {
	session *session
	number  int64
	saves   []*roundSave // the latest few, under leader.mu
	// pauses ends when a server is leaving, whose last save must not wait for another.
	pauses     context.Context
	stopPauses context.CancelFunc
}

func (s *startedSession) reply(trainer uint32) *wire.Session {
	point := s.session.barrier.resumePointOf(trainer)
	reply := &wire.Session{Id: s.session.id, Checkpoint: &wire.Checkpoint{Number: s.number, Status: point.status}}
	if point.state != nil {
		reply.State = point.state.Parts
	}
	return reply
}

func (l *leader) Attach(ctx context.Context, req *wire.JoinRequest) (*wire.Session, error) {
	if err := l.checkJoin(req); err != nil {
		return nil, err
	}
	started, gathering := l.sessionState()
	if gathering {
		return nil, errGathering
	}
	if started == nil || started.session.id == req.LostSession || started.session.storage.Err() != nil {
		var err error
		started, err = l.renewSession(ctx, started, false)
		if err != nil {
			return nil, err
		}
	}
	return started.reply(req.Trainer), started.session.err()
}

// beginSession starts a session with every server at one checkpoint: number, or the
// newest that verifies if number is 0. gathered says that all trainers are waiting for it.
func (l *leader) beginSession(ctx context.Context, number int64, gathered bool) (_ *startedSession, err error) {
	if l.self.leaving.Err() != nil {
		return nil, errLeaving
	}
	defer l.markBusy(stateLoading)()
	id := uuid.NewString()
	defer func() {
		if s, _ := l.self.sessionNamed(id); s != nil && err != nil {
			s.interrupt(wire.Interrupted("a load has failed: %v", err))
		}
	}()
	held, err := l.beginOnAll(ctx, id)
	if err != nil {
		return nil, err
	}
	restored, points, err := l.restoreWithTrainers(ctx, id, number, held)
	if err != nil {
		return nil, err
	}
	if err := l.self.keepUnconfiguredTables(ctx, restored); err != nil {
		l.interruptAll() // or a server that is leaving could save, and prune
		return nil, err
	}
	own, err := l.self.sessionNamed(id)
	if err != nil {
		return nil, err
	}
	own.barrier.resumeFrom(points, gathered)
	own.savedPoints = points
	if !gathered {
		if err := l.keepFinished(ctx, own, points); err != nil {
			return nil, err
		}
	}

	started := &startedSession{session: own, number: restored}
	started.pauses, started.stopPauses = context.WithCancel(own.storage)
	l.mu.Lock()
	l.started = started
	l.mu.Unlock()
	l.self.opts.Logger.Info("session started", "checkpoint", started.number)
	return started, nil
}

// restoreWithTrainers is restoreOnAll, and also reads the trainers' resume points. If
// number is 0 it falls back past damage in those too.
func (l *leader) restoreWithTrainers(ctx context.Context, id string, number int64, held []int64) (restored int64, points []resumePoint, err error) {
	restored, err = l.restoreOnAll(ctx, id, number, held)
	if err != nil {
		return 0, nil, err
	}
	points, err = l.self.loadedResumePoints(ctx)
	if number != 0 || !errors.Is(err, checkpoint.ErrCorrupt) {
		return restored, points, err
	}
	infos, listErr := l.self.store().List(ctx)
	if listErr != nil {
		return 0, nil, listErr
	}
	for _, info := range slices.Backward(infos) {
		if info.Number >= restored || info.Abandoned {
			continue
		}
		l.self.opts.Logger.Warn("falling back past a damaged checkpoint", "checkpoint", restored, "error", err)
		restored = info.Number
		_, points, err = l.restoreWithTrainers(ctx, id, restored, []int64{-1})
		if !errors.Is(err, checkpoint.ErrCorrupt) {
			break
		}
	}
	return restored, points, err
}

// beginOnAll opens the session on every server, which fences earlier writers. It
// returns the checkpoint that each server holds unchanged, or -1 for one that has
// moved on.
func (l *leader) beginOnAll(ctx context.Context, id string) (held []int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, l.self.opts.Timeout)
	defer cancel()
	held = make([]int64, len(l.members))
	err = l.eachServer(ctx, func(ctx context.Context, i int, m wire.MemberClient) error {
		reply, err := m.Begin(ctx, &wire.BeginRequest{Session: id, Server: uint32(i), Job: l.self.job}, grpc.WaitForReady(true))
		held[i] = reply.GetNumber()
		return err
	})
	return held, err
}

// restoreOnAll brings every server to checkpoint number, or to the newest that
// verifies if number is 0, and returns which that was.
func (l *leader) restoreOnAll(ctx context.Context, id string, number int64, held []int64) (restored int64, err error) {
	// Earlier writers are fenced now, so the newest checkpoint stays the newest.
	want := number
	if want == 0 {
		want, err = l.self.newestNumber(ctx)
		if err != nil {
			return 0, err
		}
	}
	// Servers that have just started hold it already, and need not read it twice.
	if !slices.ContainsFunc(held, func(n int64) bool { return n != want }) {
		return want, nil
	}
	err = l.eachServer(ctx, func(ctx context.Context, i int, m wire.MemberClient) error {
		reply, err := m.Restore(ctx, &wire.RestoreRequest{Session: id, Number: number})
		if i == 0 {
			restored = reply.GetNumber()
		}
		return err
	})
	return restored, err
}

func (l *leader) sessionState() (started *startedSession, gathering bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.started, l.gathering != nil
}

// startedSessionNamed returns the latest session, if that is the one named.
func (l *leader) startedSessionNamed(id string) (*startedSession, error) {
	started, _ := l.sessionState()
	if started == nil || started.session.id != id {
		return nil, wire.Interrupted("server 0 has restarted or rolled back")
	}
	return started, nil
}
