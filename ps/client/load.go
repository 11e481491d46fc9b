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
func (c *Client) Load(ctx context.Context) (Checkpoint, error) { return c.begin(ctx, 0, false) }

// LoadNumber is like Load, but for the given checkpoint and no other.
func (c *Client) LoadNumber(ctx context.Context, number int64) (Checkpoint, error) {
	if number < 1 {
		return Checkpoint{}, refusef("checkpoint numbers start at 1, not %d", number)
	}
	return c.begin(ctx, number, false)
}

// Rejoin makes this client its trainer in a running job that has no sync table, and returns
// the last status that the trainer gave. Nothing is rolled back, and no other trainer is
// disturbed or waited for. An earlier client of that rank gets [checkpoint.ErrFenced].
//
// It also serves for a first start, and after [ErrInterrupted]. If a server has restarted,
// the first Rejoin takes the job back to its newest checkpoint. Number is the checkpoint
// that the session began at, which the status may be ahead of.
func (c *Client) Rejoin(ctx context.Context) (Checkpoint, error) { return c.begin(ctx, 0, true) }

// begin replaces the session with one from the leader's Join or Rejoin.
func (c *Client) begin(ctx context.Context, number int64, rejoin bool) (Checkpoint, error) {
	c.attaching.Lock()
	defer c.attaching.Unlock()
	c.trains.Store(true)
	c.stateWanted.Store(false)
	// If the load fails, later calls must fail too, and not attach to whatever is there.
	failed := c.newSession("")
	failed.end(wire.Interrupted("Load has not succeeded"))
	c.replaceSession(failed)

	s := c.newSession("")
	s.rejoined = rejoin
	var loaded Checkpoint
	err := c.retryWhile(ctx, func(err error) bool { return errors.Is(err, ErrInterrupted) }, func() (err error) {
		loaded, err = s.join(ctx, number)
		return err
	})
	if err == nil {
		c.replaceSession(s)
		return loaded, nil
	}
	s.end(err)
	if errors.Is(err, ErrInterrupted) {
		// Load is the remedy for ErrInterrupted, so a caller's loop must not see it again.
		err = errors.New("load: " + err.Error())
	}
	return Checkpoint{}, err
}

// join gives s its ID, and restores the trainer's own state.
func (s *session) join(ctx context.Context, number int64) (Checkpoint, error) {
	call := s.leader.Join
	if s.rejoined {
		call = s.leader.Rejoin
	}
	req := &wire.JoinRequest{Job: s.description, Trainer: uint32(s.opts.Trainer), Number: number, Client: s.clientID}
	var reply *wire.Session
	err := s.retryWhileDown(ctx, 0, func() (err error) {
		reply, err = call(ctx, req)
		return err
	})
	if err != nil {
		return Checkpoint{}, err
	}
	s.id = reply.Id
	loaded := Checkpoint{Number: reply.Checkpoint.GetNumber()}
	if err := json.Unmarshal(reply.Checkpoint.GetStatus(), &loaded.Status); err != nil {
		return Checkpoint{}, err
	}
	return loaded, s.restoreOwnState(ctx, loaded, reply.State)
}
