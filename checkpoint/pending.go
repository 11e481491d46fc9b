package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/internal/wait"
)

// A Pending is a save whose state is frozen.
type Pending struct {
	// written is closed when the snapshots are no longer needed, and done when the
	// commit has ended. Without a cache they are one channel.
	written, done chan struct{}
	cached, info  Info
	cacheErr, err error
	seen          atomic.Bool

	receipt *format.Manifest // this rank's shares
	parts   []Part
	op      *collective.Operation
	chain   *chain
}

// Wait returns once the checkpoint is committed to the store, or has failed.
func (p *Pending) Wait(ctx context.Context) (Info, error) {
	if err := wait.For(ctx, p.done); err != nil {
		return Info{}, err
	}
	p.seen.Store(true)
	return p.info, p.err
}

// WaitLocal returns once this rank's files are durable in the cache. Without a
// cache it is Wait.
func (p *Pending) WaitLocal(ctx context.Context) (Info, error) {
	if p.written == p.done {
		return p.Wait(ctx)
	}
	if err := wait.For(ctx, p.written); err != nil {
		return Info{}, err
	}
	if p.cacheErr != nil {
		p.seen.Store(true)
	}
	return p.cached, p.cacheErr
}

// waitUntilRunning waits until at most limit saves are unfinished. They end in order.
func (s *Saver) waitUntilRunning(ctx context.Context, limit int) error {
	if i := len(s.pending) - 1 - limit; i >= 0 {
		if err := wait.For(ctx, s.pending[i].done); err != nil {
			return err
		}
	}
	s.pending = slices.DeleteFunc(s.pending, func(p *Pending) bool { return wait.IsClosed(p.done) && (p.err == nil || p.seen.Load()) })
	// A long outage must not fill memory with failures that all say the same.
	const maxUnseen = 16
	if len(s.pending) > maxUnseen+limit {
		s.pending = slices.Delete(s.pending, 1, 2)
	}
	return nil
}

// takeUnseenFailures returns the failures that no call has returned yet, once.
func (s *Saver) takeUnseenFailures() error {
	var failures []error
	for _, p := range s.pending {
		if wait.IsClosed(p.done) && p.err != nil && !p.seen.Load() {
			p.seen.Store(true)
			failures = append(failures, p.err)
		}
	}
	return errors.Join(failures...)
}

// waitForRoom returns the last save, if any, once it is written and the cache can
// take another.
func (s *Saver) waitForRoom(ctx context.Context) (before *Pending, err error) {
	if n := len(s.pending); n > 0 {
		before = s.pending[n-1]
		if err := wait.For(ctx, before.written); err != nil {
			return nil, err
		}
	}
	return before, s.waitUntilRunning(ctx, s.options.CacheSize-1)
}

func (p *Pending) finish(info Info, err error) {
	p.info = info
	if err != nil {
		p.err = fmt.Errorf("save checkpoint %d: %w", p.receipt.Number, err)
		p.chain.broken.Store(true)
	}
	close(p.done)
}
