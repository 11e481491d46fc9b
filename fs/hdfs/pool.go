package hdfs

import (
	"context"
	iofs "io/fs"
	"slices"
	"sync"
	"time"
)

// idleTime is how long an unused session is kept. Each one calls the NameNode
// every second, so many ranks must not hold theirs from one save to the next.
const idleTime = 5 * time.Second

// A pool lends each operation a session to itself, connecting as many as are
// wanted at once.
type pool struct {
	settings settings
	ctx      context.Context // ends, with every session, when the pool is closed
	cancel   context.CancelCauseFunc

	mu        sync.Mutex
	idle      []*session
	lent      int
	namenodes []string // in the order to try; those that failed lately are last
}

func newPool(settings settings) *pool {
	p := &pool{settings: settings, namenodes: slices.Clone(settings.client.Addresses)}
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	return p
}

// borrow returns a connected session, whose calls fail once ctx ends.
func (p *pool) borrow(ctx context.Context) (*session, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	s, namenodes, err := p.take()
	if err != nil {
		return nil, err
	}
	s.bind(ctx)
	if s.client == nil {
		if err := s.explain(s.connect(namenodes)); err != nil {
			s.spoil()
			s.release()
			return nil, err
		}
	}
	return s, nil
}

// take returns the most recently used session that is sound, or else a new one
// and the NameNodes to connect it to.
func (p *pool) take() (*session, []string, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return nil, nil, iofs.ErrClosed
	}
	p.lent++
	for i, s := range slices.Backward(p.idle) {
		if s.spoiled.Load() {
			continue
		}
		stoppedInTime := s.expiry.Stop()
		if stoppedInTime {
			p.idle = slices.Delete(p.idle, i, i+1)
			return s, nil, nil
		}
	}
	return newSession(p), slices.Clone(p.namenodes), nil
}

// put takes back a session, and keeps it if it is sound.
func (p *pool) put(s *session) {
	p.mu.Lock()
	p.lent--
	keep := !s.spoiled.Load() && p.ctx.Err() == nil
	if keep {
		p.idle = append(p.idle, s)
		s.expiry = time.AfterFunc(idleTime, func() { p.expire(s) })
	}
	p.mu.Unlock()
	if !keep {
		s.close()
		p.logoutIfDone()
	}
}

func (p *pool) expire(s *session) {
	p.mu.Lock()
	p.idle = slices.DeleteFunc(p.idle, func(other *session) bool { return other == s })
	p.mu.Unlock()
	s.close()
}

// demote notes that a NameNode failed or is standing by. New sessions try it
// last, and the idle ones connected to it are not lent again.
func (p *pool) demote(address string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.namenodes = append(slices.DeleteFunc(p.namenodes, func(a string) bool { return a == address }), address)
	for _, s := range p.idle {
		if s.namenode.Load() == address {
			s.spoil()
		}
	}
}

func (p *pool) close() {
	p.mu.Lock()
	p.cancel(iofs.ErrClosed)
	idle := p.idle
	p.idle = nil
	p.mu.Unlock()
	for _, s := range idle {
		s.expiry.Stop()
		s.close()
	}
	p.logoutIfDone()
}

// logoutIfDone ends the Kerberos login once nothing can use it any more.
func (p *pool) logoutIfDone() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil && p.lent == 0 && p.settings.kerberos != nil {
		p.settings.kerberos.logout()
	}
}
