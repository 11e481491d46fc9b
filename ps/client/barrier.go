package client

import (
	"cmp"
	"context"
	"encoding/json"

	"google.golang.org/protobuf/proto"

	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/trainstatus"
)

// Barrier flushes, and waits for every trainer that has not finished. Sync tables
// then apply the pushes they hold, in trainer order. If the servers' timeout
// passes first, it fails with [ErrInterrupted] and names the missing trainers.
func (c *Client) Barrier(ctx context.Context) error {
	_, err := c.arrive(ctx, arrival{})
	return err
}

// EndStep is a [Client.Barrier] from which this trainer could resume with status.
// Servers that are told to exit, or to save now, save at such a point.
func (c *Client) EndStep(ctx context.Context, status trainstatus.Status) error {
	_, err := c.arrive(ctx, arrival{status: &status, stateOnDemand: true})
	return err
}

// Report flushes, and records that this trainer could resume with status. It waits for no
// other trainer, and is refused in a job with a sync table. Later checkpoints hold the
// status, and [Client.Rejoin] returns it.
func (c *Client) Report(ctx context.Context, status trainstatus.Status) error {
	_, err := c.arrive(ctx, arrival{status: &status, method: wire.Tables_Report_FullMethodName})
	return err
}

// Finish flushes, and takes this trainer out of all barriers and saves until the
// next Load. They record status for it.
//
// After [Client.Rejoin] it also commits a checkpoint, so that no recovery needs this trainer.
func (c *Client) Finish(ctx context.Context, status trainstatus.Status) error {
	_, err := c.arrive(ctx, arrival{status: &status, finish: true})
	if err == nil && c.currentSession().rejoined {
		_, err = c.SaveNow(ctx)
	}
	return err
}

// An arrival is one trainer's call to all servers at a barrier, or in place of one.
type arrival struct {
	method string // the default is Barrier
	status *trainstatus.Status
	finish bool
	// stateOnDemand leaves the trainer's own state out, unless the servers have asked for it.
	stateOnDemand bool
}

// arrive returns the request that saves the round it ended.
func (c *Client) arrive(ctx context.Context, a arrival) (*wire.SaveRequest, error) {
	req, state, err := c.prepareArrival(ctx, a)
	if err != nil {
		return nil, err
	}
	if err := c.Flush(ctx); err != nil {
		return nil, err
	}
	save := &wire.SaveRequest{}
	return save, c.runChange(ctx, func(ctx context.Context, ch *change) error {
		if state != nil {
			if err := ch.putState(ctx, state); err != nil {
				return err
			}
		}
		return c.eachServer(ctx, func(ctx context.Context, server int) error {
			result, err := ch.send(ctx, server, cmp.Or(a.method, wire.Tables_Barrier_FullMethodName), func(call *wire.Call) any {
				own := proto.CloneOf(req)
				own.Call = call
				return own
			})
			if server == 0 {
				save.Session, save.Round = ch.id, result.Number
				c.stateWanted.Store(result.StateWanted)
			}
			return err
		})
	})
}

func (c *Client) prepareArrival(ctx context.Context, a arrival) (req *wire.BarrierRequest, state *wire.State, err error) {
	req = &wire.BarrierRequest{Finish: a.finish}
	if a.status == nil {
		return req, nil, nil
	}
	req.Status, err = json.Marshal(a.status)
	// The leader sends all trainers' statuses in one message.
	if err := cmp.Or(wire.Refuse(cmp.Or(err, a.status.Validate())), c.checkSize("statuses", len(req.Status)*c.job.Trainers)); err != nil {
		return nil, nil, err
	}
	switch own := c.own.Load(); {
	case own == nil:
	case a.stateOnDemand && !c.stateWanted.Load():
		req.LacksState = true
	default:
		req.WithState = true
		state, err = own.capture(ctx)
	}
	return req, state, err
}
