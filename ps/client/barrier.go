package client

import (
	"cmp"
	"context"
	"encoding/json"

	"github.com/ckpt/ckpt/ps/internal/wire"
	"github.com/ckpt/ckpt/trainstatus"
)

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
