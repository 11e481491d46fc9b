package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/internal/wait"
)

// An uploader takes a Saver's cached saves to the store, one at a time, on a goroutine
// that runs while any are waiting. After a failure it is stalled, and tries again until
// each save has landed, can never land, or has been replaced by a newer one.
type uploader struct {
	saver   *Saver
	cache   *tier.Cache
	lane    *collective.Lane
	running sync.WaitGroup
	hurry   chan struct{} // cuts the pause before the next try short

	mu sync.Mutex
	// changed is closed and replaced whenever something below changes.
	changed   chan struct{}
	isRunning bool
	queue     []*upload // in order
	inFlight  int64     // the number that the try under way has picked
	// tries counts the tries begun, and lastFailed is the last that failed.
	tries, lastFailed int
	// stall is the failure of the last try, or nil if it went well.
	stall error
	// lastGivenUp is the error of the last save that left the queue without landing.
	lastGivenUp error
	// damaged is the last save that can never land. It stays in the cache until the
	// store has a newer one, for a restart to find and report.
	damaged int64
	// leftBehind are the saves that Abort or a fence ended. They stay in the cache too.
	leftBehind []int64
	// behind holds the acknowledged saves that are newer than the store's newest.
	behind []acknowledgement
	stored string // the UUID of the store's newest checkpoint
}

type acknowledgement struct {
	number, step int64
	time         time.Time
}

func newUploader(s *Saver, cache *tier.Cache, stored string) *uploader {
	return &uploader{
		saver: s, cache: cache, lane: s.group.NewLane(s.owner, "uploads"),
		hurry: make(chan struct{}, 1), changed: make(chan struct{}), stored: stored,
	}
}

func (u *uploader) run() {
	s := u.saver
	ctx, end := s.store.begin(s.background)
	defer end()
	// A rank must not pause for as long as the others wait for it.
	longestPause := min(30*time.Second, s.group.Timeout/4)
	pauses := backoff.ExponentialBackOff{InitialInterval: min(time.Second, longestPause), Multiplier: 2, MaxInterval: longestPause}
	for u.beginTry() {
		err := u.try(ctx)
		if err == nil {
			pauses.Reset()
			continue
		}
		if !u.recordFailure(err, ctx.Err() != nil) {
			continue
		}
		select {
		case <-time.After(pauses.NextBackOff()):
		case <-u.hurry:
		case <-ctx.Done():
		}
	}
}

// try returns an error if the store or another rank is in trouble.
func (u *uploader) try(ctx context.Context) (err error) {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	// After an outage it may take a rank a few steps to find the others.
	for range 3 {
		if u.lag().Err != nil || err != nil {
			if err := u.learnLastCommit(ctx); err != nil || u.isIdle() {
				return err
			}
		}
		err = u.uploadNext(ctx)
		if !errors.Is(err, collective.ErrMovedOn) {
			break
		}
	}
	if errors.Is(err, ErrUnknownOutcome) {
		ctx, cancel := wait.Briefly(ctx)
		defer cancel()
		if u.learnLastCommit(ctx) == nil && u.isIdle() {
			return nil
		}
	}
	return err
}

func (u *uploader) uploadNext(ctx context.Context) error {
	picked, info, err := u.saver.tryUpload(ctx, u)
	switch {
	case picked != nil && err == nil:
		u.recordCommit(info)
	case picked != nil && isFinalFailure(err):
		u.update(func() {
			u.stall = nil
			u.giveUp(err, func(other *upload) bool { return other == picked })
		})
	case err != nil:
		return err
	}
	return nil
}

// learnLastCommit finds out whether a try that seemed to fail has landed.
func (u *uploader) learnLastCommit(ctx context.Context) error {
	m, err := u.saver.ledger.ReadLastCommit(ctx, u.saver.owner)
	if m != nil && m.UUID != u.newestStored() {
		for _, next := range u.waiting() {
			if next.entry.Receipt.UUID == m.UUID {
				u.cache.MarkUploaded(ctx, next.entry)
			}
		}
		u.recordCommit(u.saver.store.describe(m))
	}
	return err
}

// update runs change under the lock, and wakes those who wait.
func (u *uploader) update(change func()) {
	u.mu.Lock()
	defer u.mu.Unlock()
	change()
	close(u.changed)
	u.changed = make(chan struct{})
}

// waitUntil returns once done, which runs under the lock, is true.
func (u *uploader) waitUntil(ctx context.Context, done func() bool) error {
	for {
		u.mu.Lock()
		isDone, changed := done(), u.changed
		u.mu.Unlock()
		if isDone {
			return nil
		}
		if err := wait.For(ctx, changed); err != nil {
			return err
		}
	}
}

// awaitTry returns once done is true, or a try has failed. If uploads are stalled
// already, that takes a try that begins after this call.
func (u *uploader) awaitTry(ctx context.Context, done func() bool) error {
	u.mu.Lock()
	needed := u.lastFailed + 1
	if u.stall != nil && !done() {
		needed = u.tries + 1
		u.hurryUp()
	}
	u.mu.Unlock()
	return u.waitUntil(ctx, func() bool { return done() || u.lastFailed >= needed })
}

func (u *uploader) hurryUp() {
	select {
	case u.hurry <- struct{}{}:
	default:
	}
}

// drain returns once the queue is empty, or a try has failed.
func (u *uploader) drain(ctx context.Context) error {
	return u.awaitTry(ctx, func() bool { return len(u.queue) == 0 })
}

// waitUntilStopped returns nil once no save is waiting and the goroutine has ended, or
// else why a try has failed.
func (u *uploader) waitUntilStopped(ctx context.Context) error {
	if err := u.drain(ctx); err != nil {
		return err
	}
	if !u.isIdle() {
		return fmt.Errorf("the newest save is not in the store yet: %v", u.lag().Err) //nolint:errorlint // not the caller's own failure
	}
	u.hurryUp()
	return u.waitUntil(ctx, func() bool { return !u.isRunning })
}

// waitForRoom holds a save back while the cache is full of others that are being
// uploaded, but does not hold up training for an outage.
func (u *uploader) waitForRoom(ctx context.Context) error {
	size := u.saver.options.CacheSize
	err := u.waitUntil(ctx, func() bool { return len(u.queue) < size || u.stall != nil })
	if err != nil || u.saver.group.WorldSize == 1 {
		return err
	}
	// Another rank may lack any of the newer saves, so a rank can drop none by itself.
	limit := 4 * size
	if err := u.awaitTry(ctx, func() bool { return len(u.queue) < limit }); err != nil {
		return err
	}
	if len(u.waiting()) >= limit {
		return fmt.Errorf("the cache is full of %d saves that cannot be uploaded: %v", limit, u.lag().Err) //nolint:errorlint // that failure is not this save's
	}
	return nil
}
