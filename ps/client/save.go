package client

import (
	"cmp"
	"context"
	"errors"

	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/trainstatus"
)

// Save is a [Client.EndStep] that then commits every server's tables and every
// trainer's status as one checkpoint, and returns its number. All trainers call it
// together. After a failure of storage alone, training can go on.
func (c *Client) Save(ctx context.Context, status trainstatus.Status) (number int64, err error) {
	req, err := c.arrive(ctx, arrival{status: &status})
	if err != nil {
		return 0, err
	}
	req.Commit = true
	err = c.runUnordered(ctx, func(ctx context.Context, _ *session) error { return c.awaitSave(ctx, req, &number) })
	return number, err
}

// SaveAsync is like Save, but returns once the tables are captured. They are written
// while training goes on. Only the result reports the commit: Flush does not wait for it.
func (c *Client) SaveAsync(ctx context.Context, status trainstatus.Status) (*Pending, error) {
	req, err := c.arrive(ctx, arrival{status: &status})
	if err != nil {
		return nil, err
	}
	// await runs twice: now until the capture, and then, with Commit, in the background.
	await := func(ctx context.Context, _ *session) error { return c.awaitSave(ctx, req, new(int64)) }
	if err := c.runUnordered(ctx, await); err != nil {
		return nil, err
	}
	req = &wire.SaveRequest{Session: req.Session, Round: req.Round, Commit: true}
	return c.startCall(ctx, callOptions{}, await)
}

func (c *Client) awaitSave(ctx context.Context, req *wire.SaveRequest, number *int64) error {
	return c.retryWhileDown(ctx, 0, func() error {
		reply, err := c.leader.Save(ctx, req)
		*number = reply.GetNumber()
		return err
	})
}

// SaveNow commits a checkpoint that the trainers need not ask for, and returns its number.
// With a sync table it waits for them to end a step, so a trainer must not call it between
// two of its own. Otherwise it saves the tables at once, with each trainer's last status.
func (c *Client) SaveNow(ctx context.Context) (number int64, err error) {
	result, err := c.askLeader(ctx, wire.Leader_SaveNow_FullMethodName, func(call *wire.Call) any { return call })
	return result.GetNumber(), err
}

// askLeader makes a numbered call whose failure leaves the tables whole, unless it is an
// interruption. So training can go on after it.
func (c *Client) askLeader(ctx context.Context, method string, request func(*wire.Call) any) (result *wire.Result, err error) {
	var failure error
	err = c.runChange(ctx, func(ctx context.Context, ch *change) error {
		result, failure = ch.send(ctx, 0, method, request)
		if errors.Is(failure, ErrInterrupted) {
			return failure
		}
		return nil
	})
	return result, cmp.Or(err, failure)
}

// Stop flushes, has the servers save what has changed as they do on SIGTERM, and
// makes them exit. They exit even if that save fails, which Stop reports.
func (c *Client) Stop(ctx context.Context) error {
	flushErr := c.Flush(ctx)
	req := &wire.DrainRequest{}
	if s := c.currentSession(); s != nil {
		req.Session = s.id
	}
	// Nothing is retried: a server that is down has nothing to save or to stop.
	_, err := c.leader.Drain(ctx, req)
	errs := []error{flushErr, wire.DecodeError(err)}
	for _, conn := range c.conns {
		if _, err := wire.NewMemberClient(conn).Stop(ctx, &wire.Empty{}); !wire.Unreachable(err) {
			errs = append(errs, wire.DecodeError(err))
		}
	}
	return errors.Join(errs...)
}
