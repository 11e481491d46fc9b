package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/google/uuid"
	"google.golang.org/protobuf/proto"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// maxPending bounds the asynchronous calls in progress, and so their memory.
const maxPending = 32

// A session is one stretch of training between rollbacks.
type session struct {
	*Client
	id, clientID string
	// live ends, with the reason, when the session can no longer be trusted.
	live context.Context
	end  context.CancelCauseFunc

	sequence     atomic.Uint64
	asyncPermits chan struct{}

	mu       sync.Mutex
	tail     *Pending // the latest ordered call
	pending  map[*Pending]bool
	firstErr error // of an asynchronous call since the last flush
}

func (c *Client) newSession(id string) *session {
	s := &session{Client: c, id: id, clientID: uuid.NewString(), asyncPermits: make(chan struct{}, maxPending), pending: map[*Pending]bool{}}
	s.live, s.end = context.WithCancelCause(c.life)
	return s
}

// currentSession returns the session, or nil if there has been none.
func (c *Client) currentSession() *session {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.session
}

func (c *Client) replaceSession(s *session) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session != nil {
		c.session.end(wire.Interrupted("this client is loading"))
	}
	c.session = s
}

// attachSession returns the session. A client that has never loaded takes the job as it finds it.
func (c *Client) attachSession(ctx context.Context) (*session, error) {
	if s := c.currentSession(); s != nil {
		return s, context.Cause(s.live)
	}
	c.attaching.Lock()
	defer c.attaching.Unlock()
	if c.currentSession() == nil {
		var reply *wire.Session
		err := c.retryWhileDown(ctx, 0, func() (err error) {
			reply, err = c.leader.Attach(ctx, &wire.JoinRequest{Job: c.description, Trainer: uint32(c.opts.Trainer)})
			return err
		})
		if err != nil {
			return nil, err
		}
		c.replaceSession(c.newSession(reply.Id))
	}
	return c.currentSession(), nil
}

// run calls fn with a context that also ends with the session, and ends the
// session if fn finds it interrupted.
func (s *session) run(ctx context.Context, fn func(context.Context, *session) error) error {
	if err := context.Cause(s.live); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.live, func() { cancel(context.Cause(s.live)) })()
	err := fn(ctx, s)
	if errors.Is(err, ErrInterrupted) {
		s.end(err)
	}
	return err
}

// runUnordered runs a call that needs no order.
func (c *Client) runUnordered(ctx context.Context, fn func(context.Context, *session) error) error {
	s, err := c.attachSession(ctx)
	if err != nil {
		return err
	}
	return s.run(ctx, fn)
}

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

// The ways to start a call.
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
		p.err = s.run(ctx, fn)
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
	return cmp.Or(err, context.Cause(s.live))
}

// A change is the numbered calls that make up one operation on the servers.
type change struct {
	*session
	applied atomic.Bool
}

// startChange queues fn behind this client's earlier changes. If fn fails after it
// may have changed anything, the session ends, so that the half cannot be saved.
func (c *Client) startChange(ctx context.Context, async bool, fn func(context.Context, *change) error) (*Pending, error) {
	return c.startCall(ctx, callOptions{ordered: true, async: async}, func(ctx context.Context, s *session) error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		ch := &change{session: s}
		err := fn(ctx, ch)
		if err == nil || errors.Is(err, ErrInterrupted) || errors.Is(err, ErrRefused) && !ch.applied.Load() {
			return err
		}
		s.end(wire.Interrupted("a call may have reached only some servers: %v", err))
		if errors.Is(err, ErrRefused) {
			return context.Cause(s.live)
		}
		return err
	})
}

// runChange runs fn behind this client's earlier changes. It returns only once fn
// has, so fn may use the caller's memory.
func (c *Client) runChange(ctx context.Context, fn func(context.Context, *change) error) error {
	p, err := c.startChange(ctx, false, fn)
	if err != nil {
		return err
	}
	<-p.done
	return p.err
}

func (s *session) callHeader(server int) *wire.Call {
	return &wire.Call{Session: s.id, Server: uint32(server), Trainer: uint32(s.opts.Trainer), Client: s.clientID}
}

// send makes one numbered call. request must put the Call it is given in its message.
func (ch *change) send(ctx context.Context, server int, method string, request func(*wire.Call) any) (*wire.Result, error) {
	call := ch.callHeader(server)
	call.Sequence = ch.sequence.Add(1)
	message, result := request(call), &wire.Result{}
	err := ch.retryWhileDown(ctx, server, func() error { return ch.conns[server].Invoke(ctx, method, message, result) })
	if err == nil {
		ch.applied.Store(true)
	}
	return result, err
}

// sendTable is send for a TableRequest.
func (ch *change) sendTable(ctx context.Context, server int, method string, req *wire.TableRequest) (*wire.Result, error) {
	return ch.send(ctx, server, method, func(call *wire.Call) any {
		req.Call = call
		return req
	})
}

// broadcast makes the same change to a table on every server, and returns their results.
func (c *Client) broadcast(ctx context.Context, method string, req *wire.TableRequest) ([]*wire.Result, error) {
	results := make([]*wire.Result, len(c.conns))
	err := c.runChange(ctx, func(ctx context.Context, ch *change) error {
		return c.eachServer(ctx, func(ctx context.Context, server int) (err error) {
			results[server], err = ch.sendTable(ctx, server, method, proto.CloneOf(req))
			return err
		})
	})
	return results, err
}

// pull reads one reply straight into values.
func (s *session) pull(ctx context.Context, server int, method, table string, keys []uint64, values []float32) error {
	req := &wire.TableRequest{Call: s.callHeader(server), Table: table, Keys: mem.Bytes(keys)}
	return s.retryWhileDown(ctx, server, func() error { return s.conns[server].Invoke(ctx, method, req, wire.Into(values)) })
}

func refusef(format string, args ...any) error { return wire.Refuse(fmt.Errorf(format, args...)) }
