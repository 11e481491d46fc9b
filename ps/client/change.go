package client

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A change is the numbered calls that make up one operation on the servers.
type change struct {
	*session
	applied atomic.Bool
}

// startChange queues fn behind this client's earlier changes. If fn fails after it
// may have changed anything, the session ends, so that the half cannot be saved.
func (c *Client) startChange(ctx context.Context, async bool, fn func(context.Context, *change) error) (*Pending, error) {
	c.trains.Store(true)
	return c.startCall(ctx, callOptions{ordered: true, async: async}, func(ctx context.Context, s *session) error {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		ch := &change{session: s}
		err := fn(ctx, ch)
		if err == nil || errors.Is(err, ErrInterrupted) || errors.Is(err, ErrRefused) && !ch.applied.Load() {
			return err
		}
		if errors.Is(err, checkpoint.ErrFenced) {
			s.end(err) // an interruption would have it take the rank back
		}
		s.end(wire.Interrupted("a call may have reached only some servers: %v", err))
		if errors.Is(err, ps.ErrFull) {
			// A trainer that took this for an interruption would roll back and fill the table for ever.
			return fmt.Errorf("%w on some servers, while others took the call, so the job needs a load: %s", ps.ErrFull, err.Error())
		}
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
