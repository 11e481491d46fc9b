package client

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

// retryWhileDown repeats a call to one server for as long as its connection is down, up to the timeout.
func (c *Client) retryWhileDown(ctx context.Context, server int, call func() error) error {
	err := wire.DecodeError(call())
	if isTransient(err) {
		err = c.retryWhile(ctx, isTransient, func() error { return wire.DecodeError(call()) })
	}
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case wire.Unreachable(err):
		return fmt.Errorf("server %d is unreachable: %w", server, err)
	}
	return err
}

// isTransient excepts a failed TLS handshake, which gRPC reports with the code of
// a server that is down, and a silence that has used up the timeout already.
func isTransient(err error) bool {
	return wire.Unreachable(err) && !wire.Silent(err) && !strings.Contains(err.Error(), "tls: ")
}

func (c *Client) retryWhile(ctx context.Context, again func(error) bool, call func() error) error {
	pauses := &backoff.ExponentialBackOff{InitialInterval: 10 * time.Millisecond, RandomizationFactor: 0.2, Multiplier: 1.6, MaxInterval: time.Second}
	deadline := time.Now().Add(c.opts.Timeout)
	for {
		err := call()
		if !again(err) || time.Now().After(deadline) {
			return err
		}
		select {
		case <-time.After(pauses.NextBackOff()):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}
