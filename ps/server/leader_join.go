package server

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A trainerGathering collects the trainers for a new session.
type trainerGathering struct {
	waiting map[uint32]*wire.JoinRequest
	full    chan struct{}
	done    chan struct{}
	started *startedSession
	err     error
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

func (l *leader) checkJoin(req *wire.JoinRequest) error {
	if !bytes.Equal(req.Job, l.self.job) {
		return incompatible.Errorf("the servers or tables have changed since this client connected")
	}
	return checkTrainer(req.Trainer, l.self.opts)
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
