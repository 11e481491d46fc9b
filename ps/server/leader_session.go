package server

import (
	"context"
	"slices"

	"github.com/google/uuid"
	"google.golang.org/grpc"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A startedSession is a session as the leader knows it.
type startedSession struct {
	session  *session
	number   int64
	statuses [][]byte
	saves    []*roundSave // the latest few, under leader.mu
}

func (s *startedSession) reply(trainer uint32) *wire.Session {
	return &wire.Session{Id: s.session.id, Checkpoint: &wire.Checkpoint{Number: s.number, Status: s.statuses[trainer]}}
}

func (l *leader) Attach(ctx context.Context, req *wire.JoinRequest) (*wire.Session, error) {
	if err := l.checkJoin(req); err != nil {
		return nil, err
	}
	started, gathering := l.sessionState()
	if started == nil {
		l.turn.Lock()
		defer l.turn.Unlock()
		started, gathering = l.sessionState()
	}
	if gathering {
		return nil, wire.Interrupted("trainers are waiting to load")
	}
	if started == nil {
		var err error
		started, err = l.beginSession(ctx, 0)
		if err != nil {
			return nil, err
		}
	}
	return started.reply(req.Trainer), started.session.err()
}

// beginSession starts a session with every server at one checkpoint: number, or the
// newest that verifies if number is 0.
func (l *leader) beginSession(ctx context.Context, number int64) (*startedSession, error) {
	if l.self.leaving.Err() != nil {
		return nil, errLeaving
	}
	id := uuid.NewString()
	held, err := l.beginOnAll(ctx, id)
	if err != nil {
		return nil, err
	}
	restored, err := l.restoreOnAll(ctx, id, number, held)
	if err != nil {
		return nil, err
	}
	own, err := l.self.sessionNamed(id)
	if err != nil {
		return nil, err
	}
	statuses, err := l.self.loadedStatuses(ctx)
	if err != nil {
		return nil, err
	}
	own.barrier.resumeFrom(statuses)

	started := &startedSession{session: own, number: restored, statuses: statuses}
	l.mu.Lock()
	l.started = started
	l.mu.Unlock()
	l.self.opts.Logger.Info("session started", "checkpoint", started.number)
	return started, nil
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
