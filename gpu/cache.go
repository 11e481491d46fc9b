package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/gpu/internal/lockstep"
)

var (
	// ErrBadBatch means that a batch was refused and no row changed. Training
	// can go on with the next.
	ErrBadBatch = engine.ErrBadBatch
	// ErrTooLarge means that a pass or a batch does not fit in memory, and
	// should be split. The message says how much it needs.
	ErrTooLarge = engine.ErrTooLarge
)

var (
	errClosed     = errors.New("the cache is closed")
	errNoPass     = errors.New("no pass is open: call BeginPass first")
	errPassOpen   = errors.New("a pass is open: call EndPass first")
	errPassEnding = errors.New("the pass is partly written back: call EndPass again")
	errNotQueued  = errors.New("no pass is queued: call QueuePass first")
)

// A Cache holds the rows of one pass at a time. It is safe for concurrent use:
// QueuePass runs beside the other calls, which take turns.
type Cache struct {
	table           Table
	config          engine.Config
	engine          engine.Engine
	shards          int
	worker, workers int
	group           *lockstep.Group // nil for a cache that trains alone
	closed          chan struct{}

	queueSlots chan struct{} // one for each pass that is in the queue, or about to be
	queueMu    sync.Mutex    // taken after mu
	queue      []*queuedPass

	mu       sync.Mutex
	next     *queuedPass // left the queue, but has not begun
	pass     *pass       // nil between passes
	watch    tableWatch
	prefetch *nextRows
}

// New returns a cache of table, whose weight and embedding must both use
// [ps.AdaGradRule].
func New(table Table, options Options) (*Cache, error) {
	config, err := options.engineConfig(table.Config().WithDefaults())
	if err != nil {
		return nil, fmt.Errorf("new cache: %w", err)
	}
	group, err := options.joinGroup(config)
	if err != nil {
		return nil, fmt.Errorf("new cache: %w", err)
	}
	var watch tableWatch
	if options.Prefetch {
		watch.table = table
	}
	if options.Backend == nil {
		options.Backend = Host{}
	}
	backend, err := options.Backend.Open(config)
	if err != nil {
		return nil, fmt.Errorf("new cache: %w", err)
	}
	return &Cache{
		table:      table,
		config:     config,
		engine:     backend,
		shards:     backend.Shards(),
		worker:     options.Worker,
		workers:    options.Workers,
		group:      group,
		watch:      watch,
		queueSlots: make(chan struct{}, cmp.Or(options.QueueDepth, 3)),
		closed:     make(chan struct{}),
	}, nil
}

// InPass reports whether a pass is open. After a load, it tells a trainer
// whether to go on pulling or to begin a pass.
func (c *Cache) InPass() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.pass != nil
}

// SetDate tells the table, between passes, the date of the data that follows.
// Rows age by the days since the latest date it was told, so every cache of a
// job may call it, and again after a restart.
func (c *Cache) SetDate(ctx context.Context, year int, month time.Month, day int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	date := time.Date(year, month, day, 0, 0, 0, 0, time.UTC)
	if y, m, d := date.Date(); y != year || m != month || d != day || year < 1970 || year > 9999 {
		return fmt.Errorf("set date: %04d-%02d-%02d is not a date between 1970 and 9999", year, month, day)
	}
	if err := c.checkBetweenPasses(); err != nil {
		return fmt.Errorf("set date: %w", err)
	}
	if err := c.table.SetDay(ctx, int(date.Unix()/(24*60*60))); err != nil {
		return fmt.Errorf("set date: %w", err)
	}
	return nil
}

// Close frees the cache's memory. It does not write back an open pass: to keep
// that, call EndPass or save a checkpoint first.
func (c *Cache) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isClosed() {
		return nil
	}
	close(c.closed)
	c.clearQueue()
	return errors.Join(c.replacePass(nil), c.engine.Close())
}

func (c *Cache) isClosed() bool {
	select {
	case <-c.closed:
		return true
	default:
		return false
	}
}

func (c *Cache) checkBetweenPasses() error {
	switch {
	case c.isClosed():
		return errClosed
	case c.pass != nil:
		return errPassOpen
	}
	return nil
}

func (c *Cache) checkInPass() error {
	switch {
	case c.isClosed():
		return errClosed
	case c.pass == nil:
		return errNoPass
	}
	return nil
}

// replacePass frees the open pass, if there is one, and makes next the open one.
func (c *Cache) replacePass(next *pass) error {
	old := c.pass
	c.pass = next
	if old == nil {
		return nil
	}
	return old.rows.Free()
}

func wrapError(operation string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", operation, err)
}
