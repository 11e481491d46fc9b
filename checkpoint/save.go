package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"time"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/internal/wait"
	"github.com/ckpt/ckpt/trainstatus"
)

// A save captures the parts, claims the next number, writes the files, publishes the
// manifest and prunes. With a cache the files go to local disk first, and the same
// commit then copies them from there. This file tells those steps in order.

// SaveCheckpoint writes the parts as the next checkpoint, and then applies
// retention. When it returns nil the checkpoint is durable: in the store or, with a
// cache, on local disk while it uploads. The state must not change meanwhile.
//
// After a failure the older checkpoints are as they were, and unless it was
// ErrFenced the next save may succeed.
func (s *Saver) SaveCheckpoint(ctx context.Context, status trainstatus.Status, parts ...Part) (Info, error) {
	s.turn.Lock()
	defer s.turn.Unlock()
	p, err := s.startSave(ctx, status, parts, false)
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
	if n := len(s.pending); n > 0 && wait.For(ctx, s.pending[n-1].written) == nil {
		earlier = s.takeUnseenFailures()
	}
	p, err := s.startSave(ctx, status, parts, true)
	return p, errors.Join(earlier, err)
}

// startSave captures the parts, and leaves the rest to a goroutine.
func (s *Saver) startSave(ctx context.Context, status trainstatus.Status, parts []Part, async bool) (*Pending, error) {
	if s.closed {
		return nil, errClosed
	}
	if s.fenced.Load() {
		return nil, ErrFenced
	}
	p := &Pending{done: make(chan struct{}), receipt: s.draftReceipt(status), chain: new(chain), op: s.commits.Begin()}
	before, waitErr := s.waitForRoom(ctx)
	c, captureErr := new(capture), errors.Join(waitErr, checkParts(parts), status.Validate())
	if captureErr == nil {
		c, captureErr = s.captureParts(ctx, p, parts, async)
	}
	// With ranks a save takes its number whatever happens, to stay in step with the
	// others, and goes on to tell them of a failed capture.
	hasRanks := s.group.WorldSize > 1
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
	if s.cache == nil {
		p.written = p.done
		go s.saveToStore(ctx, p, c, captureErr)
	} else {
		p.written = make(chan struct{})
		go s.saveThroughCache(ctx, p, before, c, captureErr)
	}
	return p, nil
}

// draftReceipt starts the next manifest. All ranks derive the same UUID for it.
func (s *Saver) draftReceipt(status trainstatus.Status) *format.Manifest {
	return &format.Manifest{
		Version:   format.Version,
		Number:    s.next,
		UUID:      uuid.NewSHA1(uuid.Nil, fmt.Append(nil, s.owner.Writer, s.next)).String(),
		Writer:    s.owner.Writer,
		Time:      time.Now().UTC(),
		Status:    status.Clone(),
		WorldSize: s.group.WorldSize,
	}
}

func (s *Saver) saveToStore(ctx context.Context, p *Pending, c *capture, captureErr error) {
	info, err := s.commit(ctx, p.op, p.receipt, captureErr, func(folder chunk.Folder) error {
		defer c.release()
		return c.write(ctx, folder, p.receipt)
	})
	c.release()
	p.finish(info, err)
}

func (s *Saver) saveThroughCache(ctx context.Context, p, before *Pending, c *capture, captureErr error) {
	entry := tier.Entry{Opened: s.owner.Opened, Follows: s.follows, Receipt: p.receipt}
	err := s.cache.Add(ctx, entry, func(folder chunk.Folder) error {
		defer c.release()
		if captureErr != nil {
			return captureErr
		}
		return c.write(ctx, folder, p.receipt)
	})
	if err == nil {
		p.cached = s.store.describe(p.receipt)
		p.cached.Uploading = true
	} else {
		p.cacheErr = fmt.Errorf("save checkpoint %d: %w", p.receipt.Number, err)
		p.chain.broken.Store(true)
	}
	close(p.written)

	if before != nil {
		<-before.done
		if err == nil && before.err != nil && before.chain == p.chain {
			err = errors.New("the checkpoint that it builds on was not uploaded")
		}
	}
	info, err := s.upload(s.background, p.op, entry, p.receipt, err)
	if err != nil && p.cacheErr == nil {
		s.store.logger().Warn("a checkpoint is in the cache, but its upload failed", "number", p.receipt.Number, "error", err)
	}
	p.finish(info, err)
}

// upload commits a cached save under the number in receipt.
func (s *Saver) upload(ctx context.Context, op *collective.Operation, e tier.Entry, receipt *format.Manifest, failed error) (Info, error) {
	info, err := s.commit(ctx, op, receipt, failed, func(to chunk.Folder) error {
		put := func(ctx context.Context, name string, size int64, write func(io.Writer) error) error {
			return ledger.CreatePrivate(ctx, to.FS, path.Join(to.Dir, name), size, write)
		}
		return chunk.NewReader(nil).CopyObjects(ctx, receipt, s.cache.Folder(e), put)
	})
	if err == nil {
		s.cache.MarkUploaded(ctx, e)
	}
	return info, err
}

// commit is one rank's side of putting a checkpoint in the store. A rank that has
// failed already passes that on to the others instead.
func (s *Saver) commit(ctx context.Context, op *collective.Operation, receipt *format.Manifest, failed error, write func(chunk.Folder) error) (info Info, err error) {
	if s.fenced.Load() {
		return Info{}, ErrFenced
	}
	err = s.agreeAndClaim(ctx, op, receipt, failed)
	if err == nil {
		writeErr := write(chunk.Folder{FS: s.store.FS, Dir: s.store.ledger().DataDir(receipt)})
		info, err = s.publishReceipts(ctx, op, receipt, writeErr)
	}
	if errors.Is(err, ErrFenced) {
		s.fenced.Store(true)
	}
	if err == nil && s.group.Rank == 0 {
		s.applyRetention(ctx, receipt.Number)
	}
	return info, err
}

// agreeAndClaim is the first round: rank 0 checks that all ranks are saving the same
// step, and claims its number.
func (s *Saver) agreeAndClaim(ctx context.Context, op *collective.Operation, receipt *format.Manifest, failed error) error {
	type intent struct{ Number, Step int64 }
	_, err := collective.Decide(ctx, op, intent{receipt.Number, receipt.Status.Step}, failed, func(intents []intent) (struct{}, error) {
		for rank, theirs := range intents {
			if theirs != intents[0] {
				return struct{}{}, fmt.Errorf("rank %d is saving step %d as checkpoint %d, and rank 0 step %d as checkpoint %d",
					rank, theirs.Step, theirs.Number, intents[0].Step, intents[0].Number)
			}
		}
		return struct{}{}, s.claimThrough(ctx, receipt.Number)
	})
	return err
}

// claimThrough skips no number: one of them may be a newer writer's, whom this
// writer must not overtake.
func (s *Saver) claimThrough(ctx context.Context, n int64) error {
	for s.claimed < n {
		if err := s.store.ledger().Claim(ctx, s.claimed+1, s.owner); err != nil {
			return err
		}
		s.claimed++
	}
	return nil
}

// publishReceipts is the second round: rank 0 joins the ranks' receipts into the
// manifest, and publishes that.
func (s *Saver) publishReceipts(ctx context.Context, op *collective.Operation, receipt *format.Manifest, writeErr error) (Info, error) {
	info, err := collective.Decide(ctx, op, receipt, writeErr, func(receipts []*format.Manifest) (Info, error) {
		m, err := format.Merge(receipts)
		if err != nil {
			return Info{}, err
		}
		return s.store.describe(m), s.store.ledger().Commit(ctx, m)
	})
	switch {
	case err == nil:
		return info, nil
	case collective.IsUnanswered(err) && writeErr == nil:
		return Info{}, fmt.Errorf("%w: %w", ErrUnknownOutcome, err)
	case s.group.Rank == 0 && !errors.Is(err, ErrUnknownOutcome):
		return Info{}, s.abandon(ctx, receipt, err)
	}
	return Info{}, err
}

// abandon frees the files of a save that failed with cause, and returns its error.
func (s *Saver) abandon(ctx context.Context, receipt *format.Manifest, cause error) error {
	ctx, cancel := wait.Linger(ctx)
	defer cancel()
	if err := s.store.ledger().Abandon(ctx, receipt); err != nil {
		s.store.logger().Warn("could not remove a failed save; the next prune will", "number", receipt.Number, "error", err)
	}
	// A newer writer's prune makes files vanish under this one.
	if !errors.Is(cause, ErrFenced) && s.store.ledger().IsFenced(ctx, s.owner) {
		return fmt.Errorf("%w: %w", ErrFenced, cause)
	}
	return cause
}

func (s *Saver) applyRetention(ctx context.Context, committed int64) {
	p := &pruner{store: s.store, policy: s.options.Keep, known: s.known}
	if _, err := p.prune(ctx); err != nil {
		s.store.logger().Warn("the checkpoint is saved, but pruning failed", "number", committed, "error", err)
	}
}
