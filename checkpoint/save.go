package checkpoint

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/trainstatus"
)

// SaveCheckpoint writes the parts as the next checkpoint, and then applies
// retention. When it returns nil the checkpoint is durable: in the store or, with a
// cache, on local disk while it uploads. The state must not change meanwhile.
//
// After a failure the older checkpoints are as they were, and unless it was
// ErrFenced the next save may succeed.
func (s *Saver) SaveCheckpoint(ctx context.Context, status trainstatus.Status, parts ...Part) (Info, error) {
	s.turn.Lock()
	defer s.turn.Unlock()
	p, err := s.start(ctx, status, parts, false)
	if err != nil {
		return Info{}, err
	}
	return p.WaitLocal(context.WithoutCancel(ctx)) // the save itself ends with ctx
}

// SaveCheckpointAsync freezes the parts and writes them in the background, where
// ctx no longer applies. It first waits for the previous save to be written, so at
// most one frozen copy exists.
//
// No failure is lost: one that Wait has not returned comes from the next call to
// this method, Flush or Close. So a non-nil Pending means that this save has
// started, even beside an error, which is then an earlier save's.
func (s *Saver) SaveCheckpointAsync(ctx context.Context, status trainstatus.Status, parts ...Part) (*Pending, error) {
	s.turn.Lock()
	defer s.turn.Unlock()
	var earlier error
	if n := len(s.pending); n > 0 && await(ctx, s.pending[n-1].written) == nil {
		earlier = s.unseenFailures()
	}
	p, err := s.start(ctx, status, parts, true)
	return p, errors.Join(earlier, err)
}

// A Pending is a save whose state is frozen.
type Pending struct {
	// written is closed when the snapshots are no longer needed, and done when the
	// commit has ended. Without a cache they are one channel.
	written, done chan struct{}
	cached, info  Info
	cacheErr, err error
	seen          atomic.Bool

	own    *manifest // this rank's shares
	parts  []Part
	rounds *rounds
	chain  *chain
}

// A chain is a full checkpoint and those that build on it.
type chain struct{ broken atomic.Bool }

// Wait returns once the checkpoint is committed to the store, or has failed.
func (p *Pending) Wait(ctx context.Context) (Info, error) {
	if err := await(ctx, p.done); err != nil {
		return Info{}, err
	}
	p.seen.Store(true)
	return p.info, p.err
}

// WaitLocal returns once this rank's files are durable in the cache. Without a
// cache it is Wait.
func (p *Pending) WaitLocal(ctx context.Context) (Info, error) {
	if p.written == p.done {
		return p.Wait(ctx)
	}
	if err := await(ctx, p.written); err != nil {
		return Info{}, err
	}
	if p.cacheErr != nil {
		p.seen.Store(true)
	}
	return p.cached, p.cacheErr
}

// waitUntilRunning waits until at most limit saves are unfinished. They end in order.
func (s *Saver) waitUntilRunning(ctx context.Context, limit int) error {
	if i := len(s.pending) - 1 - limit; i >= 0 {
		if err := await(ctx, s.pending[i].done); err != nil {
			return err
		}
	}
	s.pending = slices.DeleteFunc(s.pending, func(p *Pending) bool { return isClosed(p.done) && (p.err == nil || p.seen.Load()) })
	// A long outage must not fill memory with failures that all say the same.
	const maxUnseen = 16
	if len(s.pending) > maxUnseen+limit {
		s.pending = slices.Delete(s.pending, 1, 2)
	}
	return nil
}

func (s *Saver) unseenFailures() error {
	var failures []error
	for _, p := range s.pending {
		if isClosed(p.done) && p.err != nil && !p.seen.Swap(true) {
			failures = append(failures, p.err)
		}
	}
	return errors.Join(failures...)
}

func (s *Saver) start(ctx context.Context, status trainstatus.Status, parts []Part, async bool) (*Pending, error) {
	if s.closed {
		return nil, errClosed
	}
	if s.fenced.Load() {
		return nil, ErrFenced
	}
	p := &Pending{done: make(chan struct{}), own: s.draft(status), chain: new(chain), rounds: s.commits.begin()}
	before, waitErr := s.waitForRoom(ctx)
	c, captureErr := new(capture), errors.Join(waitErr, checkParts(parts), status.Validate())
	if captureErr == nil {
		c, captureErr = s.capture(ctx, p, parts, async)
	}
	// With ranks a save takes its number whatever happens, to stay in step with the
	// others, and goes on to tell them of a failed capture.
	hasRanks := s.options.Ranks.WorldSize > 1
	if captureErr == nil || hasRanks {
		s.next++
	}
	if waitErr != nil || captureErr != nil && !hasRanks {
		s.previous = nil
		return nil, captureErr
	}
	s.pending, s.previous = append(s.pending, p), p
	if async {
		ctx = s.background
	}
	write := func(store Store, dir string) error {
		defer c.release()
		if captureErr != nil {
			return captureErr
		}
		return c.write(ctx, store, dir, p.own)
	}
	if p.written = p.done; s.cache != nil {
		p.written = make(chan struct{})
		go s.saveThroughCache(ctx, p, before, c, write)
	} else {
		go func() {
			info, err := s.commit(ctx, p.rounds, p.own, captureErr, func(dir string) error { return write(s.store, dir) })
			c.release()
			p.finish(info, err)
		}()
	}
	return p, nil
}

// waitForRoom returns the last save, if any, once it is written and the cache can
// take another.
func (s *Saver) waitForRoom(ctx context.Context) (before *Pending, err error) {
	if n := len(s.pending); n > 0 {
		before = s.pending[n-1]
		if err := await(ctx, before.written); err != nil {
			return nil, err
		}
	}
	return before, s.waitUntilRunning(ctx, s.options.CacheSize-1)
}

func (p *Pending) finish(info Info, err error) {
	if p.info = info; err != nil {
		p.err = fmt.Errorf("save checkpoint %d: %w", p.own.Number, err)
		p.chain.broken.Store(true)
	}
	close(p.done)
}

// draft starts the next manifest. All ranks derive the same UUID for it.
func (s *Saver) draft(status trainstatus.Status) *manifest {
	return &manifest{
		Version:   formatVersion,
		Number:    s.next,
		UUID:      uuid.NewSHA1(uuid.Nil, fmt.Append(nil, s.owner.Writer, s.next)).String(),
		Writer:    s.owner.Writer,
		Time:      time.Now().UTC(),
		Status:    status.Clone(),
		WorldSize: s.options.Ranks.WorldSize,
	}
}

func (s *Saver) capture(ctx context.Context, p *Pending, parts []Part, async bool) (c *capture, err error) {
	ranks := s.options.Ranks
	c = &capture{rank: ranks.Rank, parts: slices.Clone(parts), compress: s.options.Compress, reuse: s.options.Incremental}
	if c.base, p.chain, err = s.chooseBase(ctx); err != nil {
		return c, err
	}
	p.parts = c.parts
	for _, part := range parts {
		request := CaptureRequest{Async: async, Writer: s.owner.Writer, Rank: ranks.Rank, WorldSize: ranks.WorldSize}
		request.Delta = s.options.Deltas && c.base != nil && s.previous != nil && slices.ContainsFunc(s.previous.parts, part.isSame)
		snapshot, err := part.State.Capture(ctx, request)
		if err == nil && snapshot != nil {
			c.snapshots = append(c.snapshots, snapshot)
		}
		if err == nil {
			err = checkSnapshot(snapshot, request)
		}
		if err != nil {
			c.release()
			return c, fmt.Errorf("capture part %q: %w", part.Name, err)
		}
	}
	return c, nil
}

// isSame reports whether other is the same state under the same name. A delta of one
// table on top of another would be no state at all.
func (p Part) isSame(other Part) bool {
	return p.Name == other.Name && reflect.ValueOf(p.State).Comparable() && p.State == other.State
}

func checkSnapshot(snapshot *Snapshot, request CaptureRequest) error {
	switch {
	case snapshot == nil:
		return errors.New("it returned no snapshot")
	case snapshot.Delta && !request.Delta:
		return errors.New("it returned a delta where a full snapshot was asked for")
	case len(snapshot.Meta) > 0 && !json.Valid(snapshot.Meta):
		return errors.New("its Meta is not JSON")
	}
	names := make([]string, len(snapshot.Files))
	for i, file := range snapshot.Files {
		names[i] = file.Name
	}
	return checkFileNames(names)
}

// chooseBase returns what the next save may refer to, or nil for a full save. That
// is always the newest checkpoint, which no prune deletes.
func (s *Saver) chooseBase(ctx context.Context) (base *manifest, c *chain, err error) {
	c = new(chain)
	if p := s.previous; p != nil && !p.chain.broken.Load() && (s.options.Incremental || s.options.Deltas) {
		base, c = p.own, p.chain
	} else if s.adopt {
		base, err = s.store.newestSound(ctx, s.options.Ranks.Rank)
	}
	s.adopt = false
	// Going by numbers makes all ranks end a chain together, whatever each has seen.
	period := int64(s.options.MaxChain) + 1
	if base == nil || (base.Number-1)/period != (s.next-1)/period {
		return nil, new(chain), err
	}
	return base, c, nil
}

// newestSound returns one rank's shares of the newest checkpoint, or nil if there
// is none or they are damaged. It reads them whole: a job that fell back past them
// is likely to save the very same chunks again.
func (s Store) newestSound(ctx context.Context, rank int) (*manifest, error) {
	c, err := s.Inspect(ctx, Newest)
	if err == nil && c.Info.Problem == nil {
		own := *c.manifest
		own.Shares = slices.DeleteFunc(slices.Clone(own.Shares), func(share shareRecord) bool { return share.Rank != rank })
		var damage []error
		var files []*StoredFile
		for _, share := range own.Shares {
			files = append(files, c.Source(share.Part).shareOf(rank).Files...)
		}
		if damage, err = c.verify(ctx, files); len(damage) > 0 {
			s.markDamaged(ctx, own.Number)
		} else if err == nil {
			return &own, nil
		}
	}
	if errors.Is(err, ErrNoCheckpoint) || errors.Is(err, ErrCorrupt) || errors.Is(err, ErrIncompatible) {
		return nil, nil
	}
	return nil, err
}
