package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/trainstatus"
)

// A save captures the parts, claims the next number, writes the files, publishes the
// manifest and prunes. This file tells those steps in order. If a tier takes the save,
// that tier does all that follows the capture.

// SaveCheckpoint writes the parts as the next checkpoint, and then applies
// retention. When it returns nil the checkpoint is durable: in the store or, with a
// cache, on local disk while it uploads. The state must not change meanwhile.
//
// After a failure the older checkpoints are as they were, and unless it was
// ErrFenced the next save may succeed. The call outlasts ctx by at most a second.
func (s *Saver) SaveCheckpoint(ctx context.Context, status trainstatus.Status, parts ...Part) (Info, error) {
	p, err := s.Save(ctx, SaveRequest{Status: status, Parts: parts})
	if err != nil {
		return Info{}, err
	}
	return p.WaitLocal(ctx)
}

// SaveCheckpointAsync freezes the parts and writes them in the background, where
// ctx no longer applies. It first waits for the previous save to be written, so at
// most one frozen copy exists.
//
// No failure is lost: one that Wait has not returned comes from the next call to
// this method, Flush or Close. So a non-nil Pending means that this save has
// started, even beside an error, which is then an earlier save's.
func (s *Saver) SaveCheckpointAsync(ctx context.Context, status trainstatus.Status, parts ...Part) (*Pending, error) {
	return s.Save(ctx, SaveRequest{Status: status, Parts: parts, Async: true})
}

// A SaveRequest describes one call of [Saver.Save] or [Saver.SaveToMemory].
type SaveRequest struct {
	Status trainstatus.Status
	Parts  []Part
	Async  bool
	// Last marks the save that a job makes when it is told to stop. It does not wait for room in
	// the cache, and takes the place of the waiting uploads that it does not build on.
	// It also cuts short an upload under way, unless it builds on that one or the upload is nearly done.
	Last bool
	// Began is for a caller that has itself spent time on the save, such as in copying the
	// state. The save's duration and stall count from then. The default is the time of the call.
	Began time.Time
}

// Save is SaveCheckpointAsync if the request is Async, and otherwise SaveCheckpoint,
// whose Info then comes at once from [Pending.WaitLocal].
func (s *Saver) Save(ctx context.Context, request SaveRequest) (*Pending, error) {
	return s.save(ctx, request, anySave)
}

// save also returns, if it is Async, the unseen failures of the earlier saves that match.
func (s *Saver) save(ctx context.Context, request SaveRequest, match func(*Pending) bool) (*Pending, error) {
	request.Began = cmp.Or(request.Began, time.Now())
	release, err := s.takeTurn(ctx)
	if err != nil {
		s.skipSaves(1)
		return nil, err
	}
	defer release()
	var earlier error
	if request.Async && s.waitUntilWritten(ctx) == nil {
		earlier = s.takeUnseenFailures(match)
	}
	p, err := s.startSave(ctx, request)
	if err == nil && !request.Async {
		_, err = p.WaitLocal(context.WithoutCancel(ctx)) // the save itself ends with ctx
	}
	if earlier != nil {
		err = errors.Join(earlier, err)
	}
	return p, err
}

// startSave captures the parts, and leaves the rest to a goroutine.
func (s *Saver) startSave(ctx context.Context, request SaveRequest) (*Pending, error) {
	if err := s.checkCanSave(); err != nil {
		return nil, err
	}
	s.memory.ForgetDivergence()
	ctx = s.store.watchRetries(ctx)
	p := &Pending{began: request.Began, written: make(chan struct{}), save: s.writer.BeginSave(request.Status), parts: slices.Clone(request.Parts), saver: s}
	p.save.IsLast = request.Last
	if err := s.waitUntilWritten(ctx); err != nil {
		s.skipSave()
		return nil, err
	}
	c, captureErr := s.captureParts(ctx, p, request.Async)
	// With ranks, a failed capture goes on as far as telling the others.
	if captureErr != nil && s.writer.Group.WorldSize == 1 {
		s.skipSave()
		s.store.emit(p.event(Info{}, captureErr))
		return nil, captureErr
	}
	s.writer.Advance()
	s.pending, s.previous = append(s.pending, p), p
	if request.Async {
		ctx, p.frozen = s.background, time.Now()
	}
	go func() { p.finishWriting(s.writeSave(ctx, p, c, captureErr)) }()
	return p, nil
}

func (s *Saver) checkCanSave() error {
	if s.closed {
		return errClosed
	}
	if s.writer.WasFenced() {
		return ErrFenced
	}
	return nil
}

// skipSave records a save that never started. With ranks it uses up its number, to
// stay in step with the others.
func (s *Saver) skipSave() {
	s.previous = nil
	if s.writer.Group.WorldSize > 1 {
		s.writer.Advance()
	}
}

// writeSave returns once the save is durable, in a tier or the store.
func (s *Saver) writeSave(ctx context.Context, p *Pending, c *capture, captureErr error) (info Info, err error) {
	defer c.release() // in case the save ends before it writes
	if c.tier != nil {
		info, err = s.saveToTier(ctx, p, c, captureErr)
	} else {
		info, err = s.saveToStore(ctx, p, c, captureErr)
	}
	s.writer.NoteFailure(err)
	s.store.emit(p.event(info, err))
	if err == nil {
		s.noteHealth(info)
	}
	return info, err
}

func (s *Saver) saveToTier(ctx context.Context, p *Pending, c *capture, captureErr error) (_ Info, err error) {
	ctx, endWatch := s.clock.Watch(ctx)
	defer endWatch()
	ctx, end := s.store.begin(ctx)
	defer end()
	p.save.HasDelta = c.hasDelta
	p.upload, err = c.tier.Save(ctx, p.save, captureErr, func(to atomicfs.Tree, dir string) error {
		defer c.release()
		return p.write(ctx, c, to, dir)
	})
	if err != nil {
		return Info{}, err
	}
	info := s.store.describe(p.save.Receipt.Summarize())
	info.Uploading, info.Health = true, p.save.Health
	return info, nil
}

func (s *Saver) saveToStore(ctx context.Context, p *Pending, c *capture, captureErr error) (_ Info, err error) {
	ctx, end := s.begin(ctx)
	defer end(&err)
	w, op, receipt := s.writer, p.save.Op, p.save.Receipt
	if w.WasFenced() {
		return Info{}, ErrFenced
	}
	mine := commit.Intent{Number: receipt.Number, Step: receipt.Status.Step, Base: c.baseNumber(), Footprint: c.Footprint}
	err = w.AgreeAndClaim(ctx, op, mine, captureErr)
	if errors.Is(err, format.ErrBaseDamaged) {
		s.store.logger().Warn("starting a new chain with a full checkpoint", "error", err)
		mine.Base = 0
		err = w.AgreeAndClaim(ctx, op, mine, s.makeFull(ctx, p, c, err))
	}
	if err != nil {
		return Info{}, err
	}
	summary, err := w.PublishReceipts(ctx, op, receipt, s.writeToStore(ctx, p, c), nil)
	if err != nil {
		return Info{}, w.Abandon(ctx, receipt, err)
	}
	p.save.HasDelta = c.hasDelta
	p.save.Committed(summary)
	if op.Outage() == nil {
		op.TidyDuring(ctx, func() { s.retention.AfterCommit(ctx, summary) })
	}
	return s.store.describe(summary), nil
}

// writeToStore writes this rank's files, and writes them again in full if they turn out to build on damaged bytes.
func (s *Saver) writeToStore(ctx context.Context, p *Pending, c *capture) error {
	defer c.release()
	w, receipt := s.writer, p.save.Receipt
	if err := p.write(ctx, c, w.Ledger.Tree, w.Ledger.DataDir(receipt)); err != nil {
		return err
	}
	err := w.RecheckBases(ctx, p.save, p.save.IsLast || s.clock.IsStopping())
	receipt.Timing = p.timing()
	if !errors.Is(err, format.ErrBaseDamaged) {
		return err
	}
	s.store.logger().Warn("starting a new chain with a full checkpoint", "error", err)
	if err := cmp.Or(s.makeFull(ctx, p, c, err), w.Unwrite(ctx, receipt)); err != nil {
		return err
	}
	return p.write(ctx, c, w.Ledger.Tree, w.Ledger.DataDir(receipt))
}
