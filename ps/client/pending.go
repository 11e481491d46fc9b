package client

import (
	"cmp"
	"context"
	"maps"
	"slices"
)

// maxPending bounds the asynchronous calls in progress, and so their memory.
const maxPending = 32

// A Pending is an asynchronous call.
type Pending struct {
	done chan struct{}
	err  error
}

// Wait returns the call's result. Giving up on the wait does not cancel the call.
func (p *Pending) Wait(ctx context.Context) error {
	select {
	case <-p.done:
		return p.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// callOptions say how a background call relates to the others.
type callOptions struct {
	ordered bool // after the ordered calls before it
	async   bool // Flush waits for it and reports its error
}

// startCall runs fn in the background.
func (c *Client) startCall(ctx context.Context, how callOptions, fn func(context.Context, *session) error) (*Pending, error) {
	s, err := c.attachSession(ctx)
	if err != nil {
		return nil, err
	}
	if how.async {
		select {
		case s.asyncPermits <- struct{}{}:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	p := &Pending{done: make(chan struct{})}
	var previous *Pending
	s.mu.Lock()
	if how.ordered {
		previous, s.tail = s.tail, p
	}
	if how.async {
		s.pending[p] = true
	}
	s.mu.Unlock()

	go func() {
		defer close(p.done)
		if previous != nil {
			<-previous.done
		}
		p.err = s.runOrFollow(ctx, fn)
		if how.async {
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.pending, p)
			s.firstErr = cmp.Or(s.firstErr, p.err)
			<-s.asyncPermits
		}
	}()
	return p, nil
}

// Flush waits for this client's asynchronous calls, and returns the first error
// among those that have ended since the previous Flush.
func (c *Client) Flush(ctx context.Context) error {
	s := c.currentSession()
	if s == nil {
		return nil
	}
	s.mu.Lock()
	pending := slices.Collect(maps.Keys(s.pending))
	s.mu.Unlock()
	for _, p := range pending {
		_ = p.Wait(ctx) // a failure is in s.firstErr
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	err := s.firstErr
	s.firstErr = nil
	if !c.trains.Load() && c.life.Err() == nil {
		return err
	}
	return cmp.Or(err, context.Cause(s.live))
}
