package client

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/google/uuid"
	"google.golang.org/grpc"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A session is one stretch of training between rollbacks.
type session struct {
	*Client
	id, clientID string
	rejoined     bool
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

// attachSession returns the session. A client that has never loaded takes the job as it
// finds it, and one that has only pulled does so again whenever its session is over.
func (c *Client) attachSession(ctx context.Context) (*session, error) {
	s := c.currentSession()
	if s != nil && !s.shouldFollow() {
		return s, context.Cause(s.live)
	}
	c.attaching.Lock()
	defer c.attaching.Unlock()
	if c.currentSession() == s {
		req := &wire.JoinRequest{Job: c.description, Trainer: uint32(c.opts.Trainer)}
		if s != nil {
			req.LostSession = s.id
		}
		var reply *wire.Session
		err := c.retryWhileDown(ctx, 0, func() (err error) {
			reply, err = c.leader.Attach(ctx, req)
			return err
		})
		if err != nil {
			return nil, err
		}
		c.replaceSession(c.newSession(reply.Id))
	}
	return c.currentSession(), nil
}

func (s *session) shouldFollow() bool {
	return !s.trains.Load() && errors.Is(context.Cause(s.live), ErrInterrupted)
}

// runOrFollow is run, and runs a reader's call once more if the job has a new session.
// The whole call is repeated, so that no reply mixes two sessions.
func (s *session) runOrFollow(ctx context.Context, fn func(context.Context, *session) error) error {
	err := s.run(ctx, fn)
	if !errors.Is(err, ErrInterrupted) || !s.shouldFollow() {
		return err
	}
	next, err := s.attachSession(ctx)
	if err != nil {
		return err
	}
	return next.run(ctx, fn)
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
	return s.runOrFollow(ctx, fn)
}

func (s *session) callHeader(server int) *wire.Call {
	return &wire.Call{Session: s.id, Server: uint32(server), Trainer: uint32(s.opts.Trainer), Client: s.clientID}
}

// pull reads one reply straight into values.
func (s *session) pull(ctx context.Context, server int, method, table string, keys []uint64, values []float32) error {
	req := &wire.TableRequest{Call: s.callHeader(server), Table: table, Keys: mem.Bytes(keys)}
	return invokePull(ctx, func(options ...grpc.CallOption) error {
		return s.retryWhileDown(ctx, server, func() error { return s.conns[server].Invoke(ctx, method, req, wire.Into(values), options...) })
	})
}
