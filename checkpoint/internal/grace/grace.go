// Package grace bounds a writer's waits once it has been asked to stop. After the deadline a call
// is given up if no rank has moved bytes for a while. So a dead store or rank cannot hold the job,
// and a save that can still be made is never cut off.
package grace

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/internal/wait"
)

const (
	// Patience is how long a call may go without progress after the deadline.
	Patience = 5 * time.Second
	// Once a call has been given up, those after it get only so long to show progress.
	shortPatience = time.Second
)

// ErrOver is the cause of a call that was given up.
var ErrOver = fmt.Errorf("the grace period is over, and the store or another rank has made no progress for %v: %w", Patience, context.DeadlineExceeded)

// A Clock holds one rank's deadline. Any goroutine may use it.
type Clock struct {
	pulse *collective.Pulse // nil for a lone rank

	mu       sync.Mutex
	deadline time.Time
	// changed is closed and replaced when the deadline changes.
	changed chan struct{}
	// moved is the last progress of this rank, and anyMoved that of any.
	moved, anyMoved time.Time
	hasGivenUp      bool
}

// NewClock returns a Clock without a deadline, for a group that has opened a root.
func NewClock(group collective.Group) *Clock {
	return &Clock{pulse: group.NewPulse(), changed: make(chan struct{})}
}

// SetDeadline also applies to the calls under way. The zero time lifts the deadline.
func (c *Clock) SetDeadline(deadline time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.deadline, c.hasGivenUp = deadline, false
	close(c.changed)
	c.changed = make(chan struct{})
}

// IsStopping reports whether there is a deadline, passed or not.
func (c *Clock) IsStopping() bool {
	deadline, _ := c.readDeadline()
	return !deadline.IsZero()
}

func (c *Clock) readDeadline() (_ time.Time, changed <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.deadline, c.changed
}

// NoteProgress records that this rank has got further.
func (c *Clock) NoteProgress() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.moved = time.Now()
	c.anyMoved, c.hasGivenUp = c.moved, false
}

// Bound starts a call that may be given up. end finishes it, and names the cause in its error.
func (c *Clock) Bound(ctx context.Context) (_ context.Context, end func(*error)) {
	ctx, endWatch := c.Watch(ctx)
	ctx, cancel := context.WithCancelCause(ctx)
	began := time.Now()
	go func() {
		for {
			var due <-chan time.Time
			left, changed := c.giveUpIfStuck(began, cancel)
			if left > 0 {
				due = time.After(left)
			}
			select {
			case <-ctx.Done():
				return
			case <-changed:
			case <-due:
			}
		}
	}()
	return ctx, func(err *error) {
		if *err != nil && errors.Is(context.Cause(ctx), ErrOver) && !errors.Is(*err, ErrOver) {
			*err = fmt.Errorf("%w: %w", ErrOver, *err)
		}
		cancel(nil)
		endWatch()
	}
}

// giveUpIfStuck otherwise returns when to ask again, or 0 if there is no deadline.
func (c *Clock) giveUpIfStuck(began time.Time, giveUp context.CancelCauseFunc) (left time.Duration, changed <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.deadline.IsZero() {
		return 0, c.changed
	}
	allowed := Patience
	if c.hasGivenUp {
		allowed = shortPatience
	}
	left = max(time.Until(c.deadline), Patience-time.Since(c.anyMoved), allowed-time.Since(began), 0)
	if left == 0 {
		c.hasGivenUp = true
		giveUp(ErrOver)
	}
	return left, c.changed
}

// Watch starts a call that is never given up. Its progress counts for the other calls, also on other ranks.
func (c *Clock) Watch(ctx context.Context) (_ context.Context, end func()) {
	watched := wait.WithProgress(ctx, c.NoteProgress)
	if c.pulse == nil {
		return watched, func() {}
	}
	ctx, cancel := context.WithCancel(wait.WithoutProgress(ctx))
	var sharing sync.WaitGroup
	sharing.Go(func() { c.shareProgress(ctx) })
	return watched, func() {
		cancel()
		sharing.Wait()
	}
}

// shareProgress tells the other ranks that this one is moving bytes, and hears the same of them.
func (c *Clock) shareProgress(ctx context.Context) {
	for c.awaitDeadlineNear(ctx) {
		since := time.Now()
		if wait.Sleep(ctx, c.pulse.Interval()) != nil {
			return
		}
		c.mu.Lock()
		isMoving := !c.moved.Before(since)
		c.mu.Unlock()
		if c.pulse.Exchange(ctx, isMoving) {
			c.mu.Lock()
			c.anyMoved, c.hasGivenUp = time.Now(), false
			c.mu.Unlock()
		}
	}
}

// awaitDeadlineNear allows for ranks whose deadlines are some seconds earlier. It reports false if ctx ends.
func (c *Clock) awaitDeadlineNear(ctx context.Context) bool {
	for {
		var near <-chan time.Time
		deadline, changed := c.readDeadline()
		if !deadline.IsZero() {
			left := time.Until(deadline.Add(-3 * Patience))
			if left <= 0 {
				return true
			}
			near = time.After(left)
		}
		select {
		case <-ctx.Done():
			return false
		case <-changed:
		case <-near:
		}
	}
}

// WhileMoving returns a context that ends once its work has made no progress for Patience, deadline or not.
func WhileMoving(ctx context.Context) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	stuck := time.AfterFunc(Patience, cancel)
	noteProgress := func() {
		stuck.Reset(Patience)
		wait.NoteProgress(ctx)
	}
	return wait.WithProgress(ctx, noteProgress), func() {
		stuck.Stop()
		cancel()
	}
}
