package client

import (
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
