package gpu

import (
	"context"
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/gpu/internal/lockstep"
)

var (
	// ErrWorkerLost means that a worker of the group has died, left or stayed silent. The message
	// names it. The caches can neither train nor be saved: make new ones, and load a checkpoint.
	ErrWorkerLost = lockstep.ErrWorkerLost
	// ErrWorkerFailed means that a call has failed on all workers because of another one, which
	// the message names. The error is also [ErrBadBatch] or [ErrTooLarge] if that one's was.
	ErrWorkerFailed = lockstep.ErrWorkerFailed
)

// An Exchange carries messages among the caches of a group, and serves one cache. Package
// gpu/mesh has one over gRPC.
//
// BeginPass sends each distinct key to its owner, a pull brings rows back, and a push sends
// each key's sums, at 8 bytes a value. The limits on values are those of the joined batch, and
// each worker's gradients are multiplied by its own batch size. In a group, Prefetch only
// brings rows from the servers' disks. Workers that differ in slots, settings or calls fail
// for good.
type Exchange interface {
	// Place returns this worker's number, and how many there are.
	Place() (worker, workers int)
	// AllToAll sends messages[i] to worker i, and returns what each worker has sent to this
	// one, itself included. All workers call it equally often. The results are aligned to 8
	// bytes, and valid until the next call. It fails with [ErrWorkerLost] rather than wait
	// for ever, and is not called again after any error.
	AllToAll(ctx context.Context, messages [][]byte) ([][]byte, error)
}

// joinGroup returns nil without an Exchange, and otherwise fills in Worker and Workers.
func (o *Options) joinGroup(config engine.Config) (*lockstep.Group, error) {
	if o.Exchange == nil {
		return nil, nil
	}
	group, err := lockstep.New(o.Exchange, config)
	if err != nil {
		return nil, err
	}
	if o.Workers > 0 && (o.Worker != group.Worker || o.Workers != group.Workers) {
		return nil, fmt.Errorf("the options name Worker %d among %d, and the Exchange %d among %d", o.Worker, o.Workers, group.Worker, group.Workers)
	}
	o.Worker, o.Workers = group.Worker, group.Workers
	return group, nil
}

// beginPassInGroup opens this worker's share of the keys that all have queued, on all or on none.
func (c *Cache) beginPassInGroup(ctx context.Context) error {
	defer c.dropPrefetch()
	byOwner, err := c.awaitQueuedKeys(ctx)
	owned, err := c.group.ShareKeys(ctx, byOwner, err)
	if err != nil {
		return err
	}
	opened, err := c.newPass(ctx, shardDistinct(owned, c.shards), nil, c.fetch)
	if err := c.group.Agree(ctx, lockstep.BeginPass, err); err != nil {
		if opened != nil {
			return errors.Join(err, opened.rows.Free())
		}
		return err
	}
	c.pass = opened
	c.group.StartPass(0)
	return nil
}

// agreeOnEnd fails on all workers of a group if own is not nil on any.
func (c *Cache) agreeOnEnd(ctx context.Context, own error) error {
	if c.group == nil {
		return own
	}
	return c.group.Agree(ctx, lockstep.EndPass, own)
}
