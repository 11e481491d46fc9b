// Package upload is the tier of the disk cache. A save is written to the cache and acknowledged.
// An uploader then takes it through the same claim, write, publish and prune as any other save,
// as often as it takes. Package cache owns the folder.
//
//	open.go       recovering what an earlier writer left, and closing
//	save.go       adding a save
//	room.go       when a save waits for the uploads before it
//	uploader.go   the goroutine that tries and retries, and waiting for it
//	transfer.go   one try
//	plan.go       which save the ranks upload next
//	queue.go      which saves wait, and what became of the others
//	load.go       what the cache offers to a load or a rollback
package upload

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/ckpt/ckpt/checkpoint/internal/cache"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/internal/wait"
)

// An uploader takes a writer's cached saves to the store, one at a time, on a goroutine
// that runs while any are waiting. After a failure it is stalled, and tries again until
// each save has landed, can never land, or has been replaced by a newer one.
type uploader struct {
	kind    Kind
	job     tier.Job
	writer  *commit.Writer
	logger  *slog.Logger
	cache   *cache.Cache
	lane    *collective.Lane
	note    ledger.CacheNote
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
	// moved is when the uploads last made progress. retried is the failure that the store's client
	// has retried since, and outage the one for which a save has stopped waiting.
	moved           time.Time
	retried, outage error
	// isUnconfirmed means that the other ranks did not answer at the last save.
	isUnconfirmed bool
	// overtake cuts short the copy of inFlight, which began at picked. lastTook is the time of the last upload.
	overtake context.CancelCauseFunc
	picked   time.Time
	lastTook time.Duration
	// lastGivenUp is the error of the last save that left the queue without landing.
	lastGivenUp error
	// damaged is the last save that can never land. It stays in the cache until the
	// store has a newer one, for a restart to find and report.
	damaged int64
	// leftBehind are the saves that Abort or a fence ended. They stay in the cache too.
	leftBehind []int64
	// behind holds the acknowledged saves that are newer than the store's newest.
	behind []acknowledgement
	stored format.Ancestor // the store's newest checkpoint, with a number only if it is this writer's
}

type acknowledgement struct {
	number, step int64
	time         time.Time
}

func (u *uploader) run() {
	ctx, end := wait.WithLinger(u.watchTries(u.job.Background))
	defer end()
	// A rank must not pause for as long as the others wait for it.
	longestPause := min(30*time.Second, u.writer.Group.Timeout/4)
	pauses := backoff.ExponentialBackOff{InitialInterval: min(time.Second, longestPause), Multiplier: 2, MaxInterval: longestPause}
	for u.beginTry(ctx) {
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
		if u.Lag().Err != nil || err != nil {
			if err := u.learnLastCommit(ctx); err != nil || u.isIdle() {
				return err
			}
		}
		err = u.uploadNext(ctx)
		if !errors.Is(err, collective.ErrMovedOn) {
			break
		}
	}
	if errors.Is(err, format.ErrUnknownOutcome) {
		ctx, cancel := wait.Briefly(ctx)
		defer cancel()
		if u.learnLastCommit(ctx) == nil && u.isIdle() {
			return nil
		}
	}
	return err
}

func (u *uploader) uploadNext(ctx context.Context) error {
	picked, summary, err := u.tryUpload(ctx)
	switch {
	case picked != nil && err == nil:
		u.update(func() { u.lastTook = time.Since(u.picked) })
		u.recordCommit(summary)
	case errors.Is(err, format.ErrOvertaken): // the next try takes the last save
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
	m, err := u.writer.Ledger.ReadLastCommit(ctx, u.writer.Owner)
	if m != nil && m.UUID != u.newestStored().UUID {
		for _, next := range u.waiting() {
			if next.entry.Receipt.UUID == m.UUID {
				u.cache.MarkUploaded(ctx, next.entry)
			}
		}
		u.recordCommit(m.Summarize())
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

// awaitTry returns once done is true, or a try has failed.
func (u *uploader) awaitTry(ctx context.Context, done func() bool) error {
	return u.waitUntil(ctx, u.orTryFails(done))
}

// orTryFails returns a condition that also holds once a try has failed. If uploads are stalled
// already, that takes a try that begins after this call.
func (u *uploader) orTryFails(done func() bool) func() bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	needed := u.lastFailed + 1
	if u.stall != nil && !done() {
		needed = u.tries + 1
		u.hurryUp()
	}
	return func() bool { return done() || u.lastFailed >= needed }
}

func (u *uploader) hurryUp() {
	select {
	case u.hurry <- struct{}{}:
	default:
	}
}

// Flush implements [tier.Tier].
func (u *uploader) Flush(ctx context.Context) error {
	return u.awaitTry(ctx, func() bool { return len(u.queue) == 0 })
}
