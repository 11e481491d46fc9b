package gpu

import (
	"context"
	"fmt"
	"slices"
)

// A queuedPass is a pass's keys on their way to being distinct and sharded.
type queuedPass struct {
	ready  chan struct{}
	shards [][]uint64
}

// QueuePass announces the keys of a later pass, in any order and with any
// repeats. It copies them and prepares them in the background. No row is read
// until the pass begins, so none can be stale.
//
// It blocks while [Options.QueueDepth] passes are waiting.
func (c *Cache) QueuePass(ctx context.Context, keys ...[]uint64) error {
	if c.isClosed() {
		return fmt.Errorf("queue pass: %w", errClosed)
	}
	queued := &queuedPass{ready: make(chan struct{})}
	select {
	case c.queue <- queued:
	case <-c.closed:
		return fmt.Errorf("queue pass: %w", errClosed)
	case <-ctx.Done():
		return fmt.Errorf("queue pass: %w", context.Cause(ctx))
	}
	all := slices.Concat(keys...)
	go func() {
		queued.shards = shardDistinct(all, c.shards)
		close(queued.ready)
	}()
	return nil
}

// awaitQueuedKeys returns the keys of the oldest queued pass, which stays c.next.
func (c *Cache) awaitQueuedKeys(ctx context.Context) ([][]uint64, error) {
	if c.next == nil {
		select {
		case c.next = <-c.queue:
		default:
			return nil, errNotQueued
		}
	}
	select {
	case <-c.next.ready:
		return c.next.shards, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (c *Cache) clearQueue() {
	c.next = nil
	for range len(c.queue) {
		<-c.queue
	}
}
