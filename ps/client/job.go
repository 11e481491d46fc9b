package client

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"

	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/trainstatus"
)

// A Checkpoint is where a job resumes.
type Checkpoint struct {
	// Number is 0 if there is no checkpoint, and the tables are as first configured.
	Number int64
	// Status is what this trainer saved, or trainer 0's if it was not in the job.
	Status trainstatus.Status
}

// Load rolls the whole job back to the newest checkpoint that verifies. It
// interrupts the other trainers, and waits for all of them to call Load too.
// Changes since that checkpoint are dropped.
func (c *Client) Load(ctx context.Context) (Checkpoint, error) { return c.load(ctx, 0) }

// LoadNumber is like Load, but for the given checkpoint and no other.
func (c *Client) LoadNumber(ctx context.Context, number int64) (Checkpoint, error) {
	if number < 1 {
		return Checkpoint{}, refusef("checkpoint numbers start at 1, not %d", number)
	}
	return c.load(ctx, number)
}

func (c *Client) load(ctx context.Context, number int64) (Checkpoint, error) {
	c.attaching.Lock()
	defer c.attaching.Unlock()
	// If the load fails, later calls must fail too, and not attach to whatever is there.
	failed := c.newSession("")
	failed.end(wire.Interrupted("Load has not succeeded"))
	c.replaceSession(failed)

	req := &wire.JoinRequest{Job: c.description, Trainer: uint32(c.opts.Trainer), Number: number}
	var reply *wire.Session
	err := c.retryWhile(ctx, func(err error) bool { return errors.Is(err, ErrInterrupted) }, func() error {
		return c.retryWhileDown(ctx, 0, func() (err error) {
			reply, err = c.leader.Join(ctx, req)
			return err
		})
	})
	if errors.Is(err, ErrInterrupted) {
		// Load is the remedy for ErrInterrupted, so a caller's loop must not see it again.
		return Checkpoint{}, errors.New("load: " + err.Error())
	} else if err != nil {
		return Checkpoint{}, err
	}
	loaded := Checkpoint{Number: reply.Checkpoint.GetNumber()}
	if err := json.Unmarshal(reply.Checkpoint.GetStatus(), &loaded.Status); err != nil {
		return Checkpoint{}, err
	}
	c.replaceSession(c.newSession(reply.Id))
	return loaded, nil
}

// Barrier flushes, and waits for every trainer that has not finished. Sync tables
// then apply the pushes they hold, in trainer order. If the servers' timeout
// passes first, it fails with [ErrInterrupted] and names the missing trainers.
func (c *Client) Barrier(ctx context.Context) error {
	_, err := c.meetAtBarrier(ctx, nil, false)
	return err
}

// EndStep is a [Client.Barrier] from which this trainer could resume with status.
// Servers that are told to exit save at such a point.
func (c *Client) EndStep(ctx context.Context, status trainstatus.Status) error {
	_, err := c.meetAtBarrier(ctx, &status, false)
	return err
}

// Finish flushes, and takes this trainer out of all barriers and saves until the
// next Load. They record status for it.
func (c *Client) Finish(ctx context.Context, status trainstatus.Status) error {
	_, err := c.meetAtBarrier(ctx, &status, true)
	return err
}

// meetAtBarrier returns the request that saves the round it ended.
func (c *Client) meetAtBarrier(ctx context.Context, status *trainstatus.Status, finish bool) (*wire.SaveRequest, error) {
	var encoded []byte
	if status != nil {
		var err error
		encoded, err = json.Marshal(status)
		// The leader sends all trainers' statuses in one message.
		if err := cmp.Or(wire.Refuse(cmp.Or(err, status.Validate())), c.checkSize("statuses", len(encoded)*c.job.Trainers)); err != nil {
			return nil, err
		}
	}
	if err := c.Flush(ctx); err != nil {
		return nil, err
	}
	save := &wire.SaveRequest{}
	return save, c.runChange(ctx, func(ctx context.Context, ch *change) error {
		return c.eachServer(ctx, func(ctx context.Context, server int) error {
			result, err := ch.send(ctx, server, wire.Tables_Barrier_FullMethodName, func(call *wire.Call) any {
				return &wire.BarrierRequest{Call: call, Status: encoded, Finish: finish}
			})
			if server == 0 {
				save.Session, save.Round = ch.id, result.Number
			}
			return err
		})
	})
}

func (c *Client) checkSize(what string, bytes int) error {
	if bytes > c.job.MaxMessageBytes-wire.Envelope {
		return refusef("%s: %d bytes do not fit the message limit of %d", what, bytes, c.job.MaxMessageBytes)
	}
	return nil
}

// Save is a [Client.EndStep] that then commits every server's tables and every
// trainer's status as one checkpoint, and returns its number. All trainers call it
// together. After a failure of storage alone, training can go on.
func (c *Client) Save(ctx context.Context, status trainstatus.Status) (number int64, err error) {
	req, err := c.meetAtBarrier(ctx, &status, false)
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
	req, err := c.meetAtBarrier(ctx, &status, false)
	if err != nil {
		return nil, err
	}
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

// Send passes a message to another trainer, such as the next stage of a pipeline.
// Messages arrive once and in order, and a rollback drops those not yet received.
func (c *Client) Send(ctx context.Context, trainer int, message []byte) error {
	if err := c.checkSize("message", len(message)); err != nil {
		return err
	}
	_, err := c.callMailbox(ctx, wire.Tables_Send_FullMethodName, trainer, trainer, message)
	return err
}

// Receive waits for the next message from a trainer, for up to the servers' timeout.
// This client's later changes wait with it.
func (c *Client) Receive(ctx context.Context, trainer int) ([]byte, error) {
	return c.callMailbox(ctx, wire.Tables_Receive_FullMethodName, trainer, c.opts.Trainer, nil)
}

// callMailbox calls the server that keeps the recipient's mail.
func (c *Client) callMailbox(ctx context.Context, method string, peer, recipient int, data []byte) (received []byte, err error) {
	if peer < 0 || peer >= c.job.Trainers {
		return nil, refusef("there is no trainer %d among %d", peer, c.job.Trainers)
	}
	err = c.runChange(ctx, func(ctx context.Context, ch *change) error {
		result, err := ch.send(ctx, recipient%len(c.conns), method, func(call *wire.Call) any {
			return &wire.Message{Call: call, Peer: uint32(peer), Data: data}
		})
		received = result.Values
		return err
	})
	return received, err
}
