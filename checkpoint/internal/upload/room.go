package upload

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/ckpt/ckpt/internal/retryhook"
	"github.com/ckpt/ckpt/internal/wait"
)

// This file holds a save back while the cache is full of uploads that are slow, and lets it
// pass if they are stuck. A try fails only when the store's retries run out, which takes minutes,
// so a save that has to wait looks for an outage itself.

// quietTime is how long an upload must have been without progress for that to be an outage.
const quietTime = 2 * time.Second

// watchTries returns a context under which the uploader hears of its progress and its retries.
func (u *uploader) watchTries(ctx context.Context) context.Context {
	watched := wait.WithProgress(ctx, func() {
		u.job.Clock.NoteProgress()
		u.mu.Lock()
		defer u.mu.Unlock()
		u.moved, u.retried, u.outage = time.Now(), nil, nil
	})
	return retryhook.With(watched, func(pause time.Duration, failure error) {
		retryhook.Call(ctx, pause, failure)
		u.mu.Lock()
		defer u.mu.Unlock()
		u.retried = failure
	})
}

// trouble returns why uploads are not going well, or nil. The lock is held.
func (u *uploader) trouble() error { return cmp.Or(u.stall, u.outage) }

// lookForOutage sets outage if the try under way is retrying in vain, or the store is silent.
func (u *uploader) lookForOutage(ctx context.Context) {
	u.mu.Lock()
	moved, outage, isKnown := u.moved, u.retried, u.trouble() != nil
	u.mu.Unlock()
	if isKnown || time.Since(moved) < quietTime {
		return
	}
	if outage == nil {
		brief, cancel := wait.WithTimeout(ctx, quietTime)
		defer cancel()
		_, outage = u.writer.Ledger.Tree.Identify(brief)
	}
	u.update(func() {
		if ctx.Err() == nil && u.isRunning && u.moved.Equal(moved) {
			u.outage = outage
		}
	})
}

// awaitUnlessStuck returns once done, which runs under the lock, is true. It does not wait
// through an outage, or for a job that has been asked to stop.
func (u *uploader) awaitUnlessStuck(ctx context.Context, done func() bool) error {
	isOver := func() bool { return done() || u.outage != nil || u.job.Clock.IsStopping() }
	for pause := time.Duration(0); ; pause = time.Second {
		brief, cancel := context.WithTimeout(ctx, pause)
		err := u.waitUntil(brief, isOver)
		cancel()
		if err == nil {
			return nil
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		u.lookForOutage(ctx)
	}
}

func (u *uploader) waitForRoom(ctx context.Context) error {
	size := u.kind.Size
	err := u.awaitUnlessStuck(ctx, func() bool { return len(u.queue) < size || u.stall != nil || u.isUnconfirmed })
	if err != nil || u.writer.Group.WorldSize == 1 {
		return err
	}
	// Another rank may lack any of the newer saves, so a rank can drop none by itself.
	limit := 4 * size
	if err := u.awaitUnlessStuck(ctx, u.orTryFails(func() bool { return len(u.queue) < limit })); err != nil {
		return err
	}
	if len(u.waiting()) >= limit && !u.job.Clock.IsStopping() {
		return fmt.Errorf("the cache is full of %d saves that cannot be uploaded: %v", limit, u.Lag().Err) //nolint:errorlint // that failure is not this save's
	}
	return nil
}
