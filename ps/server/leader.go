package server

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A leader starts sessions and saves on all servers at once.
type leader struct {
	wire.UnsafeLeaderServer
	life    context.Context
	self    *member
	members []wire.MemberClient

	// turn orders the work that involves every server. All ranks of a Saver must
	// see the same calls in the same order.
	turn sync.Mutex

	mu        sync.Mutex
	started   *startedSession   // the latest session to have begun on every server
	gathering *trainerGathering // trainers waiting for the next
}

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

// A trainerGathering collects the trainers for a new session.
type trainerGathering struct {
	waiting map[uint32]*wire.JoinRequest
	full    chan struct{}
	done    chan struct{}
	started *startedSession
	err     error
}

func newLeader(life context.Context, self *member, members []wire.MemberClient) *leader {
	return &leader{life: life, self: self, members: members}
}

// eachServer calls fn for every server at once. The first failure cancels the rest,
// which would otherwise wait for the failed rank until they time out.
func (l *leader) eachServer(ctx context.Context, fn func(ctx context.Context, i int, m wire.MemberClient) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for i, m := range l.members {
		group.Go(func() error {
			err := wire.DecodeError(fn(ctx, i, m))
			if wire.Unreachable(err) {
				return wire.Interrupted("server %d is unreachable: %v", i, err)
			} else if err != nil {
				return fmt.Errorf("server %d: %w", i, err)
			}
			return nil
		})
	}
	return group.Wait()
}

// interruptAll wakes the trainers that wait on any server. A server that it cannot
// reach has no trainers either.
func (l *leader) interruptAll() {
	ctx, cancel := context.WithTimeout(l.life, 5*time.Second)
	defer cancel()
	_ = l.eachServer(ctx, func(ctx context.Context, _ int, m wire.MemberClient) error {
		_, _ = m.Interrupt(ctx, &wire.Empty{})
		return nil
	})
}

func (l *leader) Describe(context.Context, *wire.Empty) (*wire.Description, error) {
	return &wire.Description{Job: l.self.job}, nil
}

func (l *leader) checkJoin(req *wire.JoinRequest) error {
	if !bytes.Equal(req.Job, l.self.job) {
		return incompatible.Errorf("the servers or tables have changed since this client connected")
	}
	return checkTrainer(req.Trainer, l.self.opts)
}

func (l *leader) sessionState() (started *startedSession, gathering bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.started, l.gathering != nil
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

func (l *leader) Join(ctx context.Context, req *wire.JoinRequest) (*wire.Session, error) {
	if err := l.checkJoin(req); err != nil {
		return nil, err
	}
	g := l.joinGathering(req)
	var err error
	select {
	case <-g.full:
	case <-ctx.Done():
		err = ctx.Err()
	case <-l.life.Done():
		err = errLeaving
	case <-time.After(l.self.opts.Timeout):
		err = fmt.Errorf("no load within %v", l.self.opts.Timeout)
	}
	missing := l.leaveIfIncomplete(g, req)
	if missing != nil {
		return nil, fmt.Errorf("waiting for trainers %v: %w", missing, err)
	}
	select {
	case <-g.done:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if g.err != nil {
		return nil, g.err
	}
	return g.started.reply(req.Trainer), nil
}

func (l *leader) joinGathering(req *wire.JoinRequest) *trainerGathering {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.gathering == nil {
		l.gathering = &trainerGathering{waiting: map[uint32]*wire.JoinRequest{}, full: make(chan struct{}), done: make(chan struct{})}
		go l.restartWhenGathered(l.gathering)
	}
	g := l.gathering
	g.waiting[req.Trainer] = req
	if len(g.waiting) == l.self.opts.Trainers {
		l.gathering = nil
		close(g.full)
	}
	return g
}

// leaveIfIncomplete takes req out of g if any trainers are missing, and returns those.
func (l *leader) leaveIfIncomplete(g *trainerGathering, req *wire.JoinRequest) (missing []uint32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for trainer := range uint32(l.self.opts.Trainers) {
		if g.waiting[trainer] == nil {
			missing = append(missing, trainer)
		}
	}
	if missing != nil && g.waiting[req.Trainer] == req {
		delete(g.waiting, req.Trainer)
	}
	return missing
}

// restartWhenGathered ends the running session, so that its trainers join too, and begins the next.
func (l *leader) restartWhenGathered(g *trainerGathering) {
	defer close(g.done)
	l.turn.Lock()
	l.interruptAll()
	l.turn.Unlock()
	select {
	case <-g.full:
	case <-l.life.Done():
		g.err = errLeaving
		return
	}
	number := g.waiting[0].Number
	for trainer, req := range g.waiting {
		if req.Number != number {
			g.err = wire.Refuse(fmt.Errorf("trainers 0 and %d ask for different checkpoints", trainer))
			return
		}
	}
	l.turn.Lock()
	defer l.turn.Unlock()
	g.started, g.err = l.beginSession(l.life, number)
	if _, another := l.sessionState(); another {
		// A trainer restarted meanwhile. Its own interruption may have come too early.
		l.interruptAll()
	}
}

// beginSession starts a session with every server at one checkpoint: number, or the
// newest that verifies if number is 0.
func (l *leader) beginSession(ctx context.Context, number int64) (*startedSession, error) {
	if l.self.leaving.Err() != nil {
		return nil, errLeaving
	}
	id := uuid.NewString()
	held := make([]int64, len(l.members))
	beginCtx, cancel := context.WithTimeout(ctx, l.self.opts.Timeout)
	defer cancel()
	err := l.eachServer(beginCtx, func(ctx context.Context, i int, m wire.MemberClient) error {
		reply, err := m.Begin(ctx, &wire.BeginRequest{Session: id, Server: uint32(i), Job: l.self.job}, grpc.WaitForReady(true))
		held[i] = reply.GetNumber()
		return err
	})
	if err != nil {
		return nil, err
	}

	// Earlier writers are fenced now, so the newest checkpoint stays the newest.
	want := number
	if want == 0 {
		want, err = l.self.newestNumber(ctx)
		if err != nil {
			return nil, err
		}
	}
	// Servers that have just started hold it already, and need not read it twice.
	if slices.ContainsFunc(held, func(n int64) bool { return n != want }) {
		err := l.eachServer(ctx, func(ctx context.Context, i int, m wire.MemberClient) error {
			reply, err := m.Restore(ctx, &wire.RestoreRequest{Session: id, Number: number})
			held[i] = reply.GetNumber()
			return err
		})
		if err != nil {
			return nil, err
		}
	}

	started := &startedSession{number: held[0]}
	started.session, err = l.self.sessionNamed(id)
	if err != nil {
		return nil, err
	}
	started.statuses, err = l.self.loadedStatuses(ctx)
	if err != nil {
		return nil, err
	}
	started.session.barrier.resumeFrom(started.statuses)
	l.mu.Lock()
	l.started = started
	l.mu.Unlock()
	l.self.opts.Logger.Info("session started", "checkpoint", started.number)
	return started, nil
}

// startedSessionNamed returns the latest session, if that is the one named.
func (l *leader) startedSessionNamed(id string) (*startedSession, error) {
	started, _ := l.sessionState()
	if started == nil || started.session.id != id {
		return nil, wire.Interrupted("server 0 has restarted or rolled back")
	}
	return started, nil
}

var errLeaving = wire.Interrupted("a server is shutting down")

// interruptAllIfLeft ends the session if err means that a server has left it.
func (l *leader) interruptAllIfLeft(err error) {
	if errors.Is(err, wire.ErrInterrupted) {
		l.interruptAll()
	}
}
