package gpu

import (
	"context"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/ps"
)

// A queuedPass is a pass's keys on their way to being distinct and sharded.
type queuedPass struct {
	ready  chan struct{}
	shards [][]uint64 // by device or, in a group, by owner
}

// QueuePass announces the keys of a later pass, in any order and with any
// repeats. It copies them and prepares them in the background. The pass gets its
// rows as they are when it begins, so none can be stale.
//
// It blocks while [Options.QueueDepth] passes are waiting.
func (c *Cache) QueuePass(ctx context.Context, keys ...[]uint64) error {
	if c.isClosed() {
		return fmt.Errorf("queue pass: %w", errClosed)
	}
	queued := &queuedPass{ready: make(chan struct{})}
	select {
	case c.queueSlots <- struct{}{}:
	case <-c.closed:
		return fmt.Errorf("queue pass: %w", errClosed)
	case <-ctx.Done():
		return fmt.Errorf("queue pass: %w", context.Cause(ctx))
	}
	all := slices.Concat(keys...)
	c.queueMu.Lock()
	c.queue = append(c.queue, queued)
	c.queueMu.Unlock()
	go func() {
		if c.group != nil {
			queued.shards = dealDistinct(all, c.workers, ps.ServerOf)
		} else {
			queued.shards = shardDistinct(all, c.shards)
		}
		close(queued.ready)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.startPrefetch()
	}()
	return nil
}

// Queued returns how many passes have been queued and have not begun.
func (c *Cache) Queued() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queueMu.Lock()
	defer c.queueMu.Unlock()
	if c.next != nil {
		return len(c.queue) + 1
	}
	return len(c.queue)
}

func (c *Cache) oldestQueued() *queuedPass {
	c.queueMu.Lock()
	defer c.queueMu.Unlock()
	if len(c.queue) == 0 {
		return nil
	}
	return c.queue[0]
}

// dequeue returns nil if no pass is queued.
func (c *Cache) dequeue() *queuedPass {
	oldest := c.oldestQueued()
	if oldest != nil {
		c.queueMu.Lock()
		defer c.queueMu.Unlock()
		c.queue = slices.Delete(c.queue, 0, 1)
		<-c.queueSlots
	}
	return oldest
}

// awaitQueuedKeys returns the keys of the oldest queued pass, which stays c.next.
func (c *Cache) awaitQueuedKeys(ctx context.Context) ([][]uint64, error) {
	if c.next == nil {
		c.next = c.dequeue()
	}
	if c.next == nil {
		return nil, errNotQueued
	}
	select {
	case <-c.next.ready:
		return c.next.shards, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (c *Cache) clearQueue() {
	c.dropPrefetch()
	c.next, c.watch.isKnown = nil, false
	c.queueMu.Lock()
	defer c.queueMu.Unlock()
	for range c.queue {
		<-c.queueSlots
	}
	c.queue = nil
}
