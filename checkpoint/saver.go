package checkpoint

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/grace"
	"github.com/ckpt/ckpt/checkpoint/internal/meeting"
	"github.com/ckpt/ckpt/checkpoint/internal/memory"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/checkpoint/internal/verdict"
)

// A Saver is the one writer of a root. Its methods may be called from several
// goroutines, and take turns.
type Saver struct {
	store   Store
	options Options
	writer  *commit.Writer
	// tiers are the places nearer than the store that hold saves, the nearest first.
	tiers     []tier.Tier
	memory    *memory.Memory // nil without a MemoryDir
	retention *retention
	meetings  *meeting.Series
	clock     *grace.Clock
	history   verdict.History
	// inherited describes the saves of earlier writers that Open could not recover,
	// and first is the number of this writer's first save.
	inherited []error
	first     int64
	// maxInlineBytes is format.MaxInlineBytes, except in tests.
	maxInlineBytes int64
	// These count the calls that the other ranks have begun and this one has not, as when a
	// call ends before its turn comes. The next turn makes up for them.
	missedSaves, missedLoads atomic.Int64
	freesMemory              atomic.Bool
	// Work in the background ends with this context.
	background context.Context
	abort      context.CancelFunc

	// turn is held by the call whose turn it is, and guards the fields below and the writer's numbers.
	turn     *semaphore.Weighted
	closed   bool
	pending  []*Pending // saves that are running, or whose failure nobody has seen
	previous *Pending   // what the next save may build on
	// mayAdopt lets a first save, if incremental or of a Continuer, build on what it finds in the store.
	mayAdopt bool
}

// takeTurn waits until no other call is running, or ctx ends.
func (s *Saver) takeTurn(ctx context.Context) (release func(), err error) {
	// A call whose ctx has ended still takes a free turn, to stay in step with other ranks.
	if !s.turn.TryAcquire(1) && s.turn.Acquire(ctx, 1) != nil {
		return nil, context.Cause(ctx)
	}
	for range s.missedSaves.Swap(0) {
		s.writer.BeginCall()
		s.skipSave()
	}
	for range s.missedLoads.Swap(0) {
		s.writer.BeginCall()
		s.previous, s.mayAdopt = nil, false
	}
	return func() { s.turn.Release(1) }, nil
}

// begin is [Store.begin] for a call that is given up if it is stuck after the stop deadline.
func (s *Saver) begin(ctx context.Context) (_ context.Context, end func(*error)) {
	s.clock.NoteProgress()
	ctx, endBound := s.clock.Bound(ctx)
	ctx, endLinger := s.store.begin(ctx)
	return ctx, func(err *error) {
		endLinger()
		endBound(err)
	}
}

// SetStopDeadline says that the job has been asked to stop. From now on no save waits for room in
// the cache, and the newest is uploaded first. After the deadline, a call or a save in the background
// fails with context.DeadlineExceeded once no rank has moved bytes for five seconds. A save to the
// cache is never given up, and the Saver stays usable. The zero time undoes all that.
//
// It returns at once, and also applies to the calls that are waiting. Call it on all ranks.
func (s *Saver) SetStopDeadline(deadline time.Time) { s.clock.SetDeadline(deadline) }

// skipSaves puts this rank back in step with ranks that have begun count saves without it.
func (s *Saver) skipSaves(count int64) { s.missedSaves.Add(count) }

// agreeOnLastSave reports whether any rank wants one more save at the end of a Loop.
func (s *Saver) agreeOnLastSave(ctx context.Context, isWanted bool) (_ bool, err error) {
	ctx, end := s.begin(ctx)
	defer end(&err)
	release, err := s.takeTurn(ctx)
	if err != nil {
		return false, err
	}
	defer release()
	agreed := s.meetings.AgreeOnLastSave(ctx, isWanted, s.writer.Next())
	s.skipSaves(agreed.MissedSaves)
	return agreed.Save, agreed.Failure
}

// IsFenced reports whether another writer is known to have opened the root, so that every
// save would fail with [ErrFenced]. It asks the store, and is false if that does not answer.
func (s *Saver) IsFenced(ctx context.Context) bool {
	return s.writer.WasFenced() || s.writer.Ledger.IsFenced(ctx, s.writer.Owner)
}

// Flush waits until every save so far is committed to the store, and returns the
// failures among them that no call has returned yet.
//
// With a cache it tries a failed upload again at once, and returns nil only if the
// store holds the newest save. Older saves that this one replaced are no failure.
func (s *Saver) Flush(ctx context.Context) error {
	release, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer release()
	return s.flush(ctx)
}

func (s *Saver) flush(ctx context.Context) (err error) {
	if err := cmp.Or(s.memory.Settle(ctx), s.waitUntilWritten(ctx)); err != nil {
		return err
	}
	ctx, end := s.clock.Bound(ctx)
	defer end(&err)
	var behind error
	for _, t := range s.tiers {
		if err := t.Flush(ctx); err != nil {
			return err
		}
		behind = cmp.Or(behind, t.Lag().ErrAbove(0))
	}
	return cmp.Or(s.takeUnseenFailures(anySave), behind)
}

// Close is Flush without a context, after which the Saver refuses all work. To
// give up on saves in the background instead, call [Saver.Abort] first. Saves that
// are still only in the cache are left for the next Open, and so are saves to memory
// that are newer than the store's.
func (s *Saver) Close() error {
	ctx := context.WithoutCancel(s.background)
	release, err := s.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer release()
	if s.closed {
		return nil
	}
	s.closed = true
	err = s.flush(ctx)
	s.memory.Close(s.freesMemory.Load())
	s.closeTiers()
	return err
}

func (s *Saver) closeTiers() {
	s.abort()
	for _, t := range s.tiers {
		t.Close()
	}
}

// Abort cancels the saves and uploads in the background, and any that are started
// later. Each is then committed whole or not at all. It returns at once.
func (s *Saver) Abort() { s.abort() }

// A Lag says how far the store is behind the cache. The zero Lag is not at all.
type Lag struct {
	// Saves counts the acknowledged saves that are newer than the store's newest.
	Saves int
	// FirstStep and LastStep are the steps of the oldest and the newest of them.
	FirstStep, LastStep int64
	// Since is when the oldest of them was made.
	Since time.Time
	// Err is why the last upload failed, or nil if uploads are going well.
	Err error
}

// Lag says how far the store is behind this rank's cache. It never waits.
func (s *Saver) Lag() Lag {
	for _, t := range s.tiers {
		if lag := t.Lag(); lag.Saves > 0 {
			return Lag{Saves: lag.Saves, FirstStep: lag.FirstStep, LastStep: lag.LastStep, Since: lag.Since, Err: lag.Err}
		}
	}
	return Lag{}
}
