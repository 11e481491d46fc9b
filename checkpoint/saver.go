package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path"
	"sync"
	"sync/atomic"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/fs"
)

// Options configure a Saver. The zero value writes plain, full checkpoints from
// one process, and deletes none.
type Options struct {
	// Keep is applied after every save.
	Keep Policy
	// Ranks is for jobs of several processes.
	Ranks Ranks

	// Compress stores files losslessly compressed, so that only this package can
	// read them.
	Compress bool
	// Incremental leaves out chunks that the previous checkpoint already holds. Such
	// files too can be read only by this package.
	Incremental bool
	// Deltas lets parts that track their changes, such as tables, write only those.
	Deltas bool
	// MaxChain is the most incremental or delta checkpoints between two full ones.
	// The default is 16.
	MaxChain int

	// CacheDir, if set, is a local folder where each save becomes durable first,
	// to be uploaded in the background. Open finishes uploads that a crash cut short.
	CacheDir string
	// CacheSize is how many checkpoints the cache keeps, besides one being written.
	// A save waits while so many are still uploading. The default is 2.
	CacheSize int

	// Logger and Progress are as in Store.
	Logger   *slog.Logger
	Progress func(Progress)
}

// A Saver is the one writer of a root. Its methods may be called from several
// goroutines, and take turns.
type Saver struct {
	store   Store
	options Options
	owner   claimRecord
	cache   *cache
	// Saves and loads use commits. A Loop uses steps, also while a save is under way.
	commits, steps *lane
	fenced         atomic.Bool
	// Work in the background ends with this context.
	background context.Context
	abort      context.CancelFunc

	turn     sync.Mutex
	closed   bool
	next     int64      // the next save's number
	pending  []*Pending // saves that are running, or whose failure nobody has seen
	previous *Pending   // what the next save may build on
	// adopt lets a first incremental save build on what it finds in the store.
	adopt bool

	// These belong to the one commit that is under way.
	claimed int64
	known   map[int64]Info
}

// Open makes the caller the writer of the root at fsys. From then on no earlier
// writer can commit. ctx bounds only this call.
func Open(ctx context.Context, fsys fs.FS, options Options) (*Saver, error) {
	s, err := open(ctx, fsys, options)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", fsys, err)
	}
	return s, nil
}

func open(ctx context.Context, fsys fs.FS, options Options) (s *Saver, err error) {
	if options.Ranks, err = options.Ranks.withDefaults(); err != nil {
		return nil, err
	}
	if err := options.Keep.Validate(); err != nil {
		return nil, err
	}
	if options.MaxChain < 0 || options.CacheSize < 0 {
		return nil, errors.New("MaxChain and CacheSize must not be negative")
	}
	options.MaxChain, options.CacheSize = cmp.Or(options.MaxChain, 16), cmp.Or(options.CacheSize, 2)
	s = &Saver{store: Store{fsys, options.Logger, options.Progress}, options: options, adopt: options.Incremental, known: map[int64]Info{}}
	s.background, s.abort = context.WithCancel(context.WithoutCancel(ctx))

	var cached []cacheEntry
	if options.CacheDir != "" {
		s.cache = newCache(s.store, options)
		cached, err = s.cache.entries(ctx)
	}
	join := &lane{Ranks: options.Ranks, store: s.store, dir: path.Join(launchesDir, options.Ranks.launchName())}
	start, err := decide(ctx, join.begin(), notUploaded(cached), err, func(offers [][]string) (start opening, err error) {
		start.Owner = claimRecord{Writer: uuid.NewString(), Launch: options.Ranks.Launch}
		if start.Owner.Opened, err = s.store.claimNext(ctx, start.Owner); err == nil && s.cache != nil {
			start.Recovery, err = planRecovery(ctx, s.store, start.Owner.Opened, cached, offers)
		}
		return start, err
	})
	if err != nil {
		return nil, err
	}
	s.owner, s.next, s.claimed = start.Owner, start.Owner.Opened, start.Owner.Opened
	s.commits, s.steps = s.newLane("commits"), s.newLane("steps")
	if s.cache != nil {
		return s, s.recover(ctx, start.Recovery, cached)
	}
	return s, nil
}

// An opening is what rank 0 tells the others once all have joined.
type opening struct {
	Owner    claimRecord `json:"owner"`
	Recovery recovery    `json:"recovery"`
}

func (s *Saver) newLane(name string) *lane {
	return &lane{Ranks: s.options.Ranks, store: s.store, dir: path.Join(roundsDir, formatNumber(s.owner.Opened), name), fenced: s.checkOwner}
}

// checkOwner returns ErrFenced if the highest claim is known to be another writer's.
func (s *Saver) checkOwner(ctx context.Context) error {
	if owner, err := s.store.highestOwner(ctx); err == nil && owner.Writer != s.owner.Writer {
		return ErrFenced
	}
	return nil
}

func (s Store) highestOwner(ctx context.Context) (owner claimRecord, err error) {
	claims, err := s.numbersIn(ctx, claimsDir, "")
	if err == nil {
		err = s.readRecord(ctx, claimDir(last(claims)), &owner)
	}
	return owner, err
}

// LoadCheckpoint restores the parts from the newest checkpoint that verifies, and
// reports the damaged ones it passed in Info.Skipped. On a first run it returns
// ErrNoCheckpoint. Otherwise it is like [Store.Load].
func (s *Saver) LoadCheckpoint(ctx context.Context, parts ...Part) (Info, error) {
	return s.LoadNumber(ctx, Newest, parts...)
}

// LoadNumber is LoadCheckpoint for one checkpoint, with no fallback.
func (s *Saver) LoadNumber(ctx context.Context, number int64, parts ...Part) (Info, error) {
	s.turn.Lock()
	defer s.turn.Unlock()
	if s.closed {
		return Info{}, errClosed
	}
	r := s.commits.begin() // whatever happens, to stay in step with other ranks
	s.previous, s.adopt = nil, false
	if err := s.waitUntilRunning(ctx, 0); err != nil {
		return Info{}, err
	}
	if err := checkParts(parts); err != nil {
		return Info{}, agree(ctx, r, err)
	}
	ranks := s.options.Ranks
	return loader{s.store, r, stageParts(parts, ranks.Rank, ranks.WorldSize), s.cache, true}.load(ctx, number)
}

// Flush waits until every save so far is committed to the store, and returns the
// failures among them that no call has returned yet.
func (s *Saver) Flush(ctx context.Context) error {
	s.turn.Lock()
	defer s.turn.Unlock()
	if err := s.waitUntilRunning(ctx, 0); err != nil {
		return err
	}
	return s.unseenFailures()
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
