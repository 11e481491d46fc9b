package server

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A trainerGathering collects the trainers for a new session.
type trainerGathering struct {
	since   time.Time
	waiting map[uint32]*joiner
	leftAt  map[uint32]time.Time // when each last gave up
	// closed is closed once all trainers are waiting, or none is any more.
	closed  chan struct{}
	done    chan struct{}
	started *startedSession
	err     error
}

// A joiner is one call that waits in a gathering.
type joiner struct {
	trainer   uint32
	number    int64
	anyNumber bool
	since     time.Time
	replaced  chan struct{} // closed if another call comes with its rank
}

func (l *leader) Join(ctx context.Context, req *wire.JoinRequest) (*wire.Session, error) {
	if err := l.checkJoin(req); err != nil {
		return nil, err
	}
	started, err := l.gather(ctx, &joiner{trainer: req.Trainer, number: req.Number})
	if err != nil {
		return nil, err
	}
	return started.reply(req.Trainer), nil
}

func (l *leader) checkJoin(req *wire.JoinRequest) error {
	if !bytes.Equal(req.Job, l.self.job) {
		return incompatible.Errorf("the servers or tables have changed since this client connected")
	}
	return checkTrainer(req.Trainer, l.self.opts)
}

// gather waits for all trainers, and for the session that then begins.
func (l *leader) gather(ctx context.Context, j *joiner) (*startedSession, error) {
	g := l.joinGathering(j)
	if g == nil {
		return nil, wire.Interrupted("the trainers have stopped waiting to load")
	}
	var cause error
	select {
	case <-g.closed:
	case <-j.replaced:
	case <-ctx.Done():
		cause = ctx.Err()
	case <-l.life.Done():
		cause = errLeaving
	case <-time.After(l.self.opts.Timeout):
		cause = fmt.Errorf("no load within %v", l.self.opts.Timeout)
	}
	if err := l.leaveIfIncomplete(g, j, cause); err != nil {
		return nil, err
	}
	select {
	case <-g.done:
		return g.started, g.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// joinGathering starts a gathering if there is none, except for a joiner that would
// take any checkpoint: that one gets nil.
func (l *leader) joinGathering(j *joiner) *trainerGathering {
	l.mu.Lock()
	defer l.mu.Unlock()
	j.since, j.replaced = time.Now(), make(chan struct{})
	if l.gathering == nil {
		if j.anyNumber {
			return nil
		}
		l.gathering = &trainerGathering{
			since: j.since, waiting: map[uint32]*joiner{}, leftAt: map[uint32]time.Time{},
			closed: make(chan struct{}), done: make(chan struct{}),
		}
		go l.restartWhenGathered(l.gathering, j.trainer)
	}
	g := l.gathering
	if earlier := g.waiting[j.trainer]; earlier != nil {
		close(earlier.replaced)
	}
	g.waiting[j.trainer] = j
	if len(g.waiting) == l.self.opts.Trainers {
		l.gathering = nil
		close(g.closed)
	}
	return g
}

// leaveIfIncomplete takes j out of g, and says why, unless j is in a gathering that is full.
func (l *leader) leaveIfIncomplete(g *trainerGathering, j *joiner, cause error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if g.waiting[j.trainer] != j {
		return errTwoClients(j.trainer)
	}
	if len(g.waiting) == l.self.opts.Trainers {
		return nil
	}
	var absent, gaveUp []uint32
	for _, trainer := range g.missing(l.self.opts.Trainers) {
		if g.leftAt[trainer].After(j.since) {
			gaveUp = append(gaveUp, trainer)
		} else {
			absent = append(absent, trainer)
		}
	}
	delete(g.waiting, j.trainer)
	g.leftAt[j.trainer] = time.Now()
	if len(g.waiting) == 0 {
		l.gathering = nil
		close(g.closed)
	}
	if absent == nil {
		return fmt.Errorf("trainers %v gave up before the last had come: %w", gaveUp, cause)
	}
	return fmt.Errorf("waiting for trainers %v: %w", absent, cause)
}

func (g *trainerGathering) missing(trainers int) (missing []uint32) {
	for trainer := range uint32(trainers) {
		if g.waiting[trainer] == nil {
			missing = append(missing, trainer)
		}
	}
	return missing
}

// number returns the checkpoint that the trainers of a full gathering ask for.
func (g *trainerGathering) number() (int64, error) {
	var first *joiner
	for trainer := range uint32(len(g.waiting)) {
		switch j := g.waiting[trainer]; {
		case j.anyNumber:
		case first == nil:
			first = j
		case j.number != first.number:
			return 0, wire.Refuse(fmt.Errorf("trainers %d and %d ask for different checkpoints", first.trainer, trainer))
		}
	}
	if first == nil {
		return 0, nil
	}
	return first.number, nil
}

// restartWhenGathered ends the running session, so that its trainers join too, and begins the next.
func (l *leader) restartWhenGathered(g *trainerGathering, first uint32) {
	defer close(g.done)
	l.turn.Lock()
	l.interruptAllBecause(wire.Interrupted("trainer %d is loading", first))
	l.turn.Unlock()
	select {
	case <-g.closed:
	case <-l.life.Done():
		g.err = errLeaving
		return
	}
	if len(g.waiting) == 0 {
		g.err = errors.New("every trainer has given up")
		return
	}
	var number int64
	number, g.err = g.number()
	if g.err != nil {
		return
	}
	l.turn.Lock()
	defer l.turn.Unlock()
	g.started, g.err = l.beginSession(l.life, number, true)
	if _, another := l.sessionState(); another {
		// A trainer restarted meanwhile. Its own interruption may have come too early.
		l.interruptAll()
	}
}
