package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/trainstatus"
)

// A save captures the parts, claims the next number, writes the files, publishes the
// manifest and prunes. This file tells those steps in order. With a cache, upload.go
// takes over after the capture.
//
// Each rank describes its own files in a receipt: a manifest with only its shares.
// Rank 0 joins the receipts, and alone claims, publishes and prunes.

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

// A SaveRequest describes one call of [Saver.Save].
type SaveRequest struct {
	Status trainstatus.Status
	Parts  []Part
	Async  bool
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
		s.missedSaves.Add(1)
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
	if s.closed {
		return nil, errClosed
	}
	if s.fenced.Load() {
		return nil, ErrFenced
	}
	ctx = s.store.watchRetries(ctx)
	p := &Pending{began: request.Began, written: make(chan struct{}), receipt: s.draftReceipt(request.Status), parts: slices.Clone(request.Parts), chain: new(chain), op: s.commits.Begin()}
	if err := s.waitUntilWritten(ctx); err != nil {
		s.skipSave()
		return nil, err
	}
	c, captureErr := s.captureParts(ctx, p, request.Async)
	// With ranks, a failed capture goes on as far as telling the others.
	if captureErr != nil && s.group.WorldSize == 1 {
		s.skipSave()
		s.store.emit(p.event(Info{}, captureErr))
		return nil, captureErr
	}
	s.next++
	s.pending, s.previous = append(s.pending, p), p
	if request.Async {
		ctx, p.frozen = s.background, time.Now()
	}
	go func() { p.finishWriting(s.writeSave(ctx, p, c, captureErr)) }()
	return p, nil
}

// skipSave records a save that never started. With ranks it uses up its number, to
// stay in step with the others.
func (s *Saver) skipSave() {
	s.previous = nil
	if s.group.WorldSize > 1 {
		s.next++
	}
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

// writeSave returns once the save is durable, in the cache or the store.
func (s *Saver) writeSave(ctx context.Context, p *Pending, c *capture, captureErr error) (info Info, err error) {
	ctx, end := s.store.begin(ctx)
	defer end()
	defer c.release() // in case the save ends before it writes
	if s.uploader != nil {
		info, err = s.saveToCache(ctx, p, c, captureErr)
	} else {
		info, err = s.saveToStore(ctx, p, c, captureErr)
	}
	if errors.Is(err, ErrFenced) {
		s.fenced.Store(true)
	}
	s.store.emit(p.event(info, err))
	return info, err
}

func (s *Saver) saveToStore(ctx context.Context, p *Pending, c *capture, captureErr error) (Info, error) {
	if s.fenced.Load() {
		return Info{}, ErrFenced
	}
	mine := intent{Number: p.receipt.Number, Step: p.receipt.Status.Step, Base: c.baseNumber(), Footprint: c.footprint}
	err := s.agreeAndClaim(ctx, p.op, mine, captureErr)
	if errors.Is(err, format.ErrBaseDamaged) {
		s.store.logger().Warn("starting a new chain with a full checkpoint", "error", err)
		mine.Base = 0
		err = s.agreeAndClaim(ctx, p.op, mine, s.makeFull(ctx, p, c, err))
	}
	if err != nil {
		return Info{}, err
	}
	writeErr := c.write(ctx, s.ledger, s.ledger.DataDir(p.receipt), p.receipt)
	p.receipt.Timing = p.timing()
	info, err := s.publishReceipts(ctx, p.op, p.receipt, writeErr, nil)
	if err != nil {
		return Info{}, s.abandon(ctx, p.receipt, err)
	}
	p.chain.add(info, p.receipt, c.hasDelta)
	if p.op.Outage() == nil {
		p.op.TidyDuring(ctx, func() { s.applyRetention(ctx, info.Number) })
	}
	return info, nil
}

// An intent is what a rank is about to save.
type intent struct {
	Number, Step int64
	// Base is the checkpoint that it builds on, or 0.
	Base int64
	// Footprint is what it will add to the manifest.
	Footprint format.Footprint
}

// agreeAndClaim is the first round: rank 0 checks that all ranks are saving the same
// step, within the limits and on a sound base, and claims its number. A rank that has
// failed passes that on.
func (s *Saver) agreeAndClaim(ctx context.Context, op *collective.Operation, mine intent, failed error) error {
	_, err := collective.Decide(ctx, op, mine, failed, func(intents []intent) (struct{}, error) {
		if err := cmp.Or(checkSameSave(intents), checkFootprints(intents)); err != nil {
			return struct{}{}, err
		}
		if err := s.claimThrough(ctx, mine.Number); err != nil {
			return struct{}{}, err
		}
		return struct{}{}, s.checkBases(ctx, intents)
	})
	return cmp.Or(err, op.Outage())
}

func checkSameSave(intents []intent) error {
	first := intents[0]
	for rank, theirs := range intents {
		if theirs.Number != first.Number || theirs.Step != first.Step {
			return format.Unfit(fmt.Errorf("rank %d is saving step %d as checkpoint %d, and rank 0 step %d as checkpoint %d",
				rank, theirs.Step, theirs.Number, first.Step, first.Number))
		}
	}
	return nil
}

func checkFootprints(intents []intent) error {
	var total format.Footprint
	for _, theirs := range intents {
		total = total.Add(theirs.Footprint)
	}
	return total.CheckManifest()
}

// claimThrough skips no number: one of them may be a newer writer's, whom this
// writer must not overtake.
func (s *Saver) claimThrough(ctx context.Context, n int64) error {
	for s.claimed < n {
		if err := s.ledger.Claim(ctx, s.claimed+1, s.owner); err != nil {
			return err
		}
		s.claimed++
	}
	return nil
}

// publishReceipts is the second round: rank 0 joins the ranks' receipts into the
// manifest, runs check on that if there is one, and publishes it.
func (s *Saver) publishReceipts(ctx context.Context, op *collective.Operation, receipt *format.Manifest, writeErr error, check func(context.Context, *format.Manifest) error) (Info, error) {
	info, err := joinReceipts(ctx, op, s.group.Rank, receipt, writeErr, func(m *format.Manifest) (Info, error) {
		if check != nil {
			if err := check(ctx, m); err != nil {
				return Info{}, err
			}
		}
		return s.store.describe(m), s.ledger.Commit(ctx, s.owner, m)
	})
	if err != nil {
		return Info{}, s.explainFailedCommit(ctx, err, writeErr)
	}
	return info, nil
}

// explainFailedCommit adds ErrUnknownOutcome or ErrFenced to err where they apply.
func (s *Saver) explainFailedCommit(ctx context.Context, err, writeErr error) error {
	if collective.IsUnanswered(err) && writeErr == nil {
		return fmt.Errorf("%w: %w", ErrUnknownOutcome, err)
	}
	if s.group.Rank == 0 && !errors.Is(err, ErrUnknownOutcome) {
		return s.ledger.BlameFence(ctx, s.owner, err)
	}
	return err
}

// abandon frees the files of a save that has certainly failed, and returns cause.
func (s *Saver) abandon(ctx context.Context, receipt *format.Manifest, cause error) error {
	if s.group.Rank != 0 || errors.Is(cause, ErrUnknownOutcome) {
		return cause
	}
	ctx, cancel := ledger.AfterFailure(ctx, cause)
	defer cancel()
	if err := s.ledger.Abandon(ctx, receipt); err != nil && !errors.Is(err, ErrFenced) {
		s.store.logger().Warn("could not remove a failed save; the next prune will", "number", receipt.Number, "error", err)
	}
	return cause
}

// applyRetention prunes, on rank 0, once the number claimed is committed. It stops if a
// higher one is in use.
func (s *Saver) applyRetention(ctx context.Context, claimed int64) {
	if s.options.Keep.keepsAll() {
		s.tidyUp(ctx, claimed, s.sweepRecent)
	} else {
		s.tidyUp(ctx, claimed, s.prune)
	}
}

func (s *Saver) tidyUp(ctx context.Context, claimed int64, tidy func(context.Context, int64) error) {
	if s.group.Rank != 0 {
		return
	}
	if err := tidy(ctx, claimed); err != nil && !errors.Is(err, ErrFenced) {
		s.store.logger().Warn("the checkpoint is saved, but pruning failed", "number", claimed, "error", err)
	}
}

func (s *Saver) prune(ctx context.Context, claimed int64) error {
	p := &pruner{store: s.store, ledger: s.ledger, policy: s.options.Keep, highest: claimed, known: s.known}
	p.ledger.Memory = &s.memory
	_, err := p.prune(ctx)
	return err
}

// sweepRecent is all the prune that a writer without keep rules needs.
func (s *Saver) sweepRecent(ctx context.Context, committed int64) error {
	census, err := s.ledger.TakeRecentCensus(ctx, committed)
	if err == nil && !s.hasSweptTrash {
		s.hasSweptTrash = true
		err = census.SweepTrash(ctx)
	}
	if err != nil {
		return err
	}
	return sweep(ctx, s.ledger, census)
}
