package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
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

	receipt *format.Manifest // this rank's shares
	parts   []Part
	op      *collective.Operation
	chain   *chain
	// upload is set, before written is closed, if the save is in the cache.
	upload *upload
}

// Wait returns once the checkpoint is committed to the store, or has failed. After a
// failed upload it waits for another try, and the Saver goes on trying afterwards.
func (p *Pending) Wait(ctx context.Context) (Info, error) {
	info, err := p.WaitLocal(ctx)
	if err != nil || p.upload == nil {
		return info, err
	}
	if err := p.upload.awaitTry(ctx); err != nil {
		return Info{}, err
	}
	p.seen.Store(true)
	return p.upload.outcome()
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

func (p *Pending) finishWriting(info Info, err error) {
	if err == nil {
		p.local = info
	} else {
		p.localErr = p.fail(err)
	}
	close(p.written)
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
	event.Number, event.Step = p.receipt.Number, p.receipt.Status.Step
	event.Duration, event.Stall = timing.Save, timing.Stall
	return event
}

// fail keeps later saves from building on p, and returns err with p's number.
func (p *Pending) fail(err error) error {
	p.chain.end()
	return fmt.Errorf("save checkpoint %d: %w", p.receipt.Number, err)
}

// state says whether p is over for good, and how it has failed so far.
func (p *Pending) state() (isOver bool, failure error) {
	if !wait.IsClosed(p.written) {
		return false, nil
	}
	if p.upload == nil {
		return true, p.localErr
	}
	return p.upload.state()
}

// waitUntilWritten waits for the last save to be written, and so for all.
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

// isUncached reports whether p, which is written, has no upload to make.
func isUncached(p *Pending) bool { return p.upload == nil }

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
