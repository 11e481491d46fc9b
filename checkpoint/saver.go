package checkpoint

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
)

// A Saver is the one writer of a root. Its methods may be called from several
// goroutines, and take turns.
type Saver struct {
	store   Store
	options Options
	group   collective.Group
	owner   ledger.Owner
	cache   *tier.Cache // nil without a CacheDir
	// follows is the UUID of the store's newest checkpoint once Open had finished.
	follows string
	// Saves and loads use commits. A Loop uses steps, also while a save is under way.
	commits, steps *collective.Lane
	fenced         atomic.Bool
	// Work in the background ends with this context.
	background context.Context
	abort      context.CancelFunc

	turn     sync.Mutex
	closed   bool
	next     int64      // the next save's number
	pending  []*Pending // saves that are running, or whose failure nobody has seen
	previous *Pending   // what the next save may build on
	// mayAdopt lets a first incremental save build on what it finds in the store.
	mayAdopt bool

	// These belong to the one commit that is under way.
	claimed int64
	known   map[int64]Info
}

// Flush waits until every save so far is committed to the store, and returns the
// failures among them that no call has returned yet.
func (s *Saver) Flush(ctx context.Context) error {
	s.turn.Lock()
	defer s.turn.Unlock()
	if err := s.waitUntilRunning(ctx, 0); err != nil {
		return err
	}
	return s.takeUnseenFailures()
}

// Close is Flush without a deadline, after which the Saver refuses all work. To
// give up on saves in the background instead, call [Saver.Abort] first.
func (s *Saver) Close() error {
	s.turn.Lock()
	s.closed = true
	s.turn.Unlock()
	return s.Flush(context.Background())
}

// Abort cancels the saves and uploads in the background, and any that are started
// later. Each is then committed whole or not at all. It returns at once.
func (s *Saver) Abort() { s.abort() }
