package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/grace"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/internal/wait"
)

// A Pending is a save whose state is frozen.
type Pending struct {
	// written is closed when the snapshots are no longer needed and the save is durable
	// somewhere or has failed. Without a cache, that is the end of the save.
	written  chan struct{}
	local    Info
	localErr error
	// seen means that no later call needs to report the save's failure.
	seen atomic.Bool

	// began is when the save was asked for. frozen is when training went on, if it did
	// not wait for the whole save.
	began, frozen time.Time

	save  *commit.Save
	parts []Part
	// upload is set, before written is closed, if a tier holds the save.
	upload tier.Upload
	saver  *Saver
}

// Wait returns once the checkpoint is committed to the store, or has failed. After a
// failed upload it waits for another try, and the Saver goes on trying afterwards.
func (p *Pending) Wait(ctx context.Context) (Info, error) {
	info, err := p.WaitLocal(ctx)
	if err != nil || p.upload == nil {
		return info, err
	}
	ctx, end := p.saver.clock.Bound(ctx)
	err = p.upload.AwaitTry(ctx)
	end(&err)
	if errors.Is(err, grace.ErrOver) {
		return Info{}, fmt.Errorf("the save of step %d is in the cache, for a restart to upload: %w", info.Status.Step, err)
	}
	if err != nil {
		return Info{}, err
	}
	p.seen.Store(true)
	summary, err := p.upload.Outcome()
	if err != nil {
		return Info{}, err
	}
	return p.saver.store.describe(summary), nil
}

// WaitLocal returns once this rank's files are durable in the cache. Without a
// cache it is Wait.
func (p *Pending) WaitLocal(ctx context.Context) (Info, error) {
	if err := wait.For(ctx, p.written); err != nil {
		return Info{}, err
	}
	if p.localErr != nil {
		p.seen.Store(true)
	}
	return p.local, p.localErr
}

// Written is closed once WaitLocal would return at once.
func (p *Pending) Written() <-chan struct{} { return p.written }

func (p *Pending) finishWriting(info Info, err error) {
	if err == nil {
		p.local = info
	} else {
		p.localErr = p.save.Fail(err)
	}
	close(p.written)
}

func (p *Pending) write(ctx context.Context, c *capture, to atomicfs.Tree, dir string) error {
	err := c.Write(ctx, to, dir, p.save.Receipt)
	p.save.Receipt.Timing = p.timing()
	return err
}

// timing says how long the save has taken so far.
func (p *Pending) timing() format.Timing {
	elapsed := time.Since(p.began)
	if p.frozen.IsZero() {
		return format.Timing{Save: elapsed, Stall: elapsed}
	}
	return format.Timing{Save: elapsed, Stall: p.frozen.Sub(p.began)}
}

func (p *Pending) event(info Info, err error) Event {
	event, timing := newEvent(EventSave, p.began, info, err), p.timing()
	event.Number, event.Step = p.save.Receipt.Number, p.save.Receipt.Status.Step
	event.Duration, event.Stall = timing.Save, timing.Stall
	return event
}

// state says whether p is over for good, and how it has failed so far.
func (p *Pending) state() (isOver bool, failure error) {
	if !wait.IsClosed(p.written) {
		return false, nil
	}
	if p.upload == nil {
		return true, p.localErr
	}
	return p.upload.State()
}

// waitUntilWritten waits for the last durable save to be written, and so for all.
func (s *Saver) waitUntilWritten(ctx context.Context) error {
	if n := len(s.pending); n > 0 {
		if err := wait.For(ctx, s.pending[n-1].written); err != nil {
			return err
		}
	}
	s.forgetFinishedSaves()
	return nil
}

func (s *Saver) forgetFinishedSaves() {
	var failed []*Pending
	s.pending = slices.DeleteFunc(s.pending, func(p *Pending) bool {
		isOver, failure := p.state()
		isUnseen := failure != nil && !p.seen.Load()
		if isOver && isUnseen {
			failed = append(failed, p)
		}
		return isOver && !isUnseen
	})
	// A long outage must not fill memory with failures that all say the same. The
	// first and the latest stay.
	const maxUnseen = 16
	if excess := len(failed) - maxUnseen; excess > 0 {
		s.pending = slices.DeleteFunc(s.pending, func(p *Pending) bool { return slices.Contains(failed[1:1+excess], p) })
	}
}

func anySave(*Pending) bool { return true }

// hasNoUpload reports whether p, which is written, has failed or gone straight to the store.
func hasNoUpload(p *Pending) bool { return p.upload == nil }

// takeUnseenFailures returns, once, the failures of matching saves that no call has returned yet.
func (s *Saver) takeUnseenFailures(match func(*Pending) bool) error {
	var failures []error
	for _, p := range s.pending {
		if _, failure := p.state(); failure != nil && !p.seen.Load() && match(p) {
			p.seen.Store(true)
			failures = append(failures, failure)
		}
	}
	return errors.Join(failures...)
}
