package dataset

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/fs"
)

// A Feed gives the batches of one pass after another. It holds two passes in memory. It is
// not safe for concurrent use.
//
//	for !feed.Done() {
//		err = feed.BeginPass(ctx)
//		for batch, ok := feed.Next(); ok; batch, ok = feed.Next() { ... }
//		err = feed.EndPass(ctx)
//	}
type Feed struct {
	fsys    fs.FS
	passes  [][]string
	options Options

	position position
	open     *pass    // nil between passes
	upcoming *preload // of the pass that begins next, if it has been started
}

// New returns a feed at the start of the first pass. Each pass is the names of its files,
// which may be plain or gzip. It reads nothing yet.
func New(fsys fs.FS, passes [][]string, options Options) (*Feed, error) {
	if err := options.validate(); err != nil {
		return nil, fmt.Errorf("new feed: %w", err)
	}
	if i := slices.IndexFunc(passes, func(names []string) bool { return len(names) == 0 }); i >= 0 {
		return nil, fmt.Errorf("new feed: pass %d has no files", i)
	}
	return &Feed{fsys: fsys, passes: passes, options: options, position: position{Seed: options.Seed}}, nil
}

// Done reports whether every pass has ended.
func (f *Feed) Done() bool { return f.position.Pass == len(f.passes) }

// Pass returns how many passes have ended.
func (f *Feed) Pass() int { return f.position.Pass }

// BeginPass waits until the next pass is in memory, or after a load the one that was open,
// and starts on the one after it. It may be repeated after an error.
func (f *Feed) BeginPass(ctx context.Context) error {
	switch {
	case f.open != nil:
		return errors.New("begin pass: a pass is open: call EndPass first")
	case f.Done():
		return errors.New("begin pass: every pass has ended")
	}
	if err := f.beginPass(ctx); err != nil {
		return fmt.Errorf("begin pass %d: %w", f.position.Pass, err)
	}
	return nil
}

func (f *Feed) beginPass(ctx context.Context) error {
	cache := f.options.Cache
	if f.cacheIsInPass() {
		cache = nil // it was saved in this pass
	}
	if f.upcoming == nil {
		if err := f.checkCache(); err != nil {
			return err
		}
		f.upcoming = f.startPreload(f.position, cache)
	}
	loaded, err := f.upcoming.wait(ctx)
	if err != nil {
		if ctx.Err() == nil {
			f.upcoming = nil
		}
		return err
	}
	if cache != nil {
		if err := cache.BeginPass(ctx); err != nil {
			if cache.Queued() == 0 { // it has dropped a pass that is too large
				f.upcoming = nil
			}
			return err
		}
	}
	f.open, f.upcoming, f.position.Checksum = loaded, nil, loaded.checksum
	if next := f.position.nextPass(); next.Pass < len(f.passes) {
		f.upcoming = f.startPreload(next, f.options.Cache)
	}
	return nil
}

func (f *Feed) cacheIsInPass() bool { return f.options.Cache != nil && f.options.Cache.InPass() }

// checkCache refuses a cache that does not stand where the feed does.
func (f *Feed) checkCache() error {
	at, cache := f.position, f.options.Cache
	switch inPass := f.cacheIsInPass(); {
	case at.InCache && at.Example > 0 && !inPass:
		return fmt.Errorf("the training of its first %d examples was in a cache that has not been loaded; save and load the cache with the feed, or save between passes", at.Example)
	case inPass && !at.InCache, cache != nil && cache.Queued() > 0:
		return errors.New("the cache holds another pass; load the cache with the feed, or make both anew")
	}
	return nil
}

// Next returns the next batch, or false at the end of the pass. A checkpoint from now on
// counts that batch as trained.
func (f *Feed) Next() (batch Batch, ok bool) {
	if f.open == nil || f.position.Example >= len(f.open.order) {
		return Batch{}, false
	}
	own, end := f.open.share(f.position.Example)
	f.position.Example = end
	return f.open.batchOf(own), true
}

// EndPass has the cache write its rows back, and moves on to the next pass, whatever batches
// are left. It may be repeated after an error.
func (f *Feed) EndPass(ctx context.Context) error {
	if f.open == nil {
		return errors.New("end pass: no pass is open: call BeginPass first")
	}
	if f.options.Cache != nil {
		if err := f.options.Cache.EndPass(ctx); err != nil {
			return err
		}
	}
	f.open, f.position = nil, f.position.nextPass()
	return nil
}

// Close stops the loading of the next pass, and frees both.
func (f *Feed) Close() {
	if f.upcoming != nil {
		f.upcoming.stop()
	}
	f.open, f.upcoming = nil, nil
}

// A preload is a pass on its way into memory.
type preload struct {
	cancel context.CancelFunc
	done   chan struct{}
	pass   *pass
	err    error
}

// startPreload also queues the pass's keys, if cache is not nil.
func (f *Feed) startPreload(at position, cache Cache) *preload {
	ctx, cancel := context.WithCancel(context.Background())
	p := &preload{cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		defer cancel()
		p.pass, p.err = f.load(ctx, at)
		if p.err == nil && cache != nil {
			p.err = cache.QueuePass(ctx, p.pass.keysFrom(at.Example))
		}
	}()
	return p
}

func (f *Feed) load(ctx context.Context, at position) (*pass, error) {
	p, err := loadPass(ctx, f.fsys, f.passes[at.Pass], f.options)
	if err != nil {
		return nil, err
	}
	if at.Example > 0 && p.checksum != at.Checksum {
		return nil, fmt.Errorf("%q in %s have changed since the checkpoint, which is %d examples into them", f.passes[at.Pass], f.fsys, at.Example)
	}
	if !f.options.KeepOrder {
		p.shuffle(at.Seed, at.Pass)
	}
	return p, ctx.Err()
}

func (p *preload) wait(ctx context.Context) (*pass, error) {
	select {
	case <-p.done:
		return p.pass, p.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (p *preload) stop() {
	p.cancel()
	<-p.done
}
