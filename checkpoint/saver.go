package checkpoint

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
)

// A Saver is the one writer of a root. Its methods may be called from several
// goroutines, and take turns.
type Saver struct {
	store   Store
	options Options
	ledger  ledger.Ledger // bound to the root as it was opened
	owner   ledger.Owner
	group   collective.Group
	// Saves and loads use commits. A Loop ends on steps, perhaps while a save is under way.
	commits, steps *collective.Lane
	// runs counts those of all Loops, to number their meetings.
	runs     int64
	uploader *uploader // nil without a CacheDir
	// inherited describes the saves of earlier writers that Open could not recover,
	// and first is the number of this writer's first save.
	inherited []error
	first     int64
	// maxInlineBytes is format.MaxInlineBytes, except in tests.
	maxInlineBytes int64
	fenced         atomic.Bool
	// These count the calls that ended before their turn came. The other ranks have
	// counted theirs, so the next turn makes up for them.
	missedSaves, missedLoads atomic.Int64
	// Work in the background ends with this context.
	background context.Context
	abort      context.CancelFunc

	// turn is held by the call whose turn it is, and guards the fields below.
	turn     *semaphore.Weighted
	closed   bool
	next     int64      // the next save's number
	pending  []*Pending // saves that are running, or whose failure nobody has seen
	previous *Pending   // what the next save may build on
	// mayAdopt lets a first save, if incremental or of a Continuer, build on what it finds in the store.
	mayAdopt bool

	// These belong to the one commit that is under way.
	claimed int64
	// known and memory spare a prune from reading what an earlier one has.
	known         map[int64]Info
	memory        ledger.Memory
	hasSweptTrash bool
}

// takeTurn waits until no other call is running, or ctx ends.
func (s *Saver) takeTurn(ctx context.Context) (release func(), err error) {
	// A call whose ctx has ended still takes a free turn, to stay in step with other ranks.
	if !s.turn.TryAcquire(1) && s.turn.Acquire(ctx, 1) != nil {
		return nil, context.Cause(ctx)
	}
	for range s.missedSaves.Swap(0) {
		s.commits.Begin()
		s.skipSave()
	}
	for range s.missedLoads.Swap(0) {
		s.commits.Begin()
		s.previous, s.mayAdopt = nil, false
	}
	return func() { s.turn.Release(1) }, nil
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

func (s *Saver) flush(ctx context.Context) error {
	if err := s.waitUntilWritten(ctx); err != nil {
		return err
	}
	if s.uploader == nil {
		return s.takeUnseenFailures(anySave)
	}
	if err := s.uploader.drain(ctx); err != nil {
		return err
	}
	return cmp.Or(s.takeUnseenFailures(anySave), s.uploader.errBehind(0))
}

// Close is Flush without a deadline, after which the Saver refuses all work. To
// give up on saves in the background instead, call [Saver.Abort] first. Saves that
// are still only in the cache are left for the next Open.
func (s *Saver) Close() error {
	ctx := context.Background()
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
	if s.uploader != nil {
		s.closeCache()
	}
	s.abort()
	return err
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
	if s.uploader == nil {
		return Lag{}
	}
	return s.uploader.lag()
}
