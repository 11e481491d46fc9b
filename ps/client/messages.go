package client

import (
	"context"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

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
