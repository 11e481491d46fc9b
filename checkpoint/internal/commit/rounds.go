package commit

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// An Intent is what a rank is about to save.
type Intent struct {
	Number, Step int64
	// Base is the checkpoint that it builds on, or 0.
	Base int64
	// Footprint is what it will add to the manifest.
	Footprint format.Footprint
}

// AgreeAndClaim is the first round: rank 0 checks that all ranks are saving the same
// step, within the limits and on a sound base, and claims its number. A rank that has
// failed passes that on.
func (w *Writer) AgreeAndClaim(ctx context.Context, op *collective.Operation, mine Intent, failed error) error {
	_, err := collective.Decide(ctx, op, mine, failed, func(intents []Intent) (struct{}, error) {
		if err := cmp.Or(checkSameSave(intents), checkFootprints(intents)); err != nil {
			return struct{}{}, err
		}
		if err := w.ClaimThrough(ctx, mine.Number); err != nil {
			return struct{}{}, err
		}
		return struct{}{}, w.checkBases(ctx, intents)
	})
	return cmp.Or(err, op.Outage())
}

func checkSameSave(intents []Intent) error {
	first := intents[0]
	for rank, theirs := range intents {
		if theirs.Number != first.Number || theirs.Step != first.Step {
			return format.Unfit(fmt.Errorf("rank %d is saving step %d as checkpoint %d, and rank 0 step %d as checkpoint %d",
				rank, theirs.Step, theirs.Number, first.Step, first.Number))
		}
	}
	return nil
}

func checkFootprints(intents []Intent) error {
	var total format.Footprint
	for _, theirs := range intents {
		total = total.Add(theirs.Footprint)
	}
	return total.CheckManifest()
}

// ClaimThrough skips no number: one of them may be a newer writer's, whom this
// writer must not overtake.
func (w *Writer) ClaimThrough(ctx context.Context, n int64) error {
	for w.claimed < n {
		if err := w.Ledger.Claim(ctx, w.claimed+1, w.Owner); err != nil {
			return err
		}
		w.claimed++
	}
	return nil
}

// PublishReceipts is the second round: rank 0 joins the ranks' receipts into the
// manifest, runs check on that if there is one, and publishes it.
func (w *Writer) PublishReceipts(ctx context.Context, op *collective.Operation, receipt *format.Manifest, writeErr error, check func(context.Context, *format.Manifest) error) (format.Summary, error) {
	summary, err := JoinReceipts(ctx, op, w.Group.Rank, receipt, writeErr, func(m *format.Manifest) (format.Summary, error) {
		if check != nil {
			if err := check(ctx, m); err != nil {
				return format.Summary{}, err
			}
		}
		return m.Summarize(), w.Ledger.Commit(ctx, w.Owner, m)
	})
	if err != nil {
		return format.Summary{}, w.ExplainFailedCommit(ctx, err, writeErr)
	}
	w.NoteCommit(summary.Number)
	return summary, nil
}

// ExplainFailedCommit adds ErrUnknownOutcome or ErrFenced to err where they apply.
func (w *Writer) ExplainFailedCommit(ctx context.Context, err, writeErr error) error {
	if collective.IsUnanswered(err) && writeErr == nil {
		return fmt.Errorf("%w: %w", format.ErrUnknownOutcome, err)
	}
	if w.Group.Rank == 0 && !errors.Is(err, format.ErrUnknownOutcome) {
		return w.Ledger.BlameFence(ctx, w.Owner, err)
	}
	return err
}

// Abandon frees the files of a save that has certainly failed, and returns cause.
func (w *Writer) Abandon(ctx context.Context, receipt *format.Manifest, cause error) error {
	if w.Group.Rank != 0 || errors.Is(cause, format.ErrUnknownOutcome) {
		return cause
	}
	ctx, cancel := atomicfs.AfterFailure(ctx, cause)
	defer cancel()
	if err := w.Ledger.Abandon(ctx, receipt); err != nil && !errors.Is(err, format.ErrFenced) {
		w.Group.Logger.Warn("could not remove a failed save; the next prune will", "number", receipt.Number, "error", err)
	}
	return cause
}

// checkBases runs on rank 0 before any data is written. It looks for the files of
// the checkpoints that the ranks build on, and does not read them.
func (w *Writer) checkBases(ctx context.Context, intents []Intent) error {
	checked := map[int64]bool{0: true}
	for _, theirs := range intents {
		if checked[theirs.Base] {
			continue
		}
		checked[theirs.Base] = true
		err := w.Ledger.Objects.CheckBase(ctx, theirs.Base)
		if errors.Is(err, format.ErrCorrupt) {
			return fmt.Errorf("%w: %w", format.ErrBaseDamaged, err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
