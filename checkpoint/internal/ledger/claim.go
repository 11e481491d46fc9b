package ledger

import (
	"context"
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

// An Owner is the record in a claim: the writer that holds the number.
type Owner struct {
	Writer string `json:"writer"`
	Opened int64  `json:"opened"` // the first number that this writer claimed
	Launch string `json:"launch,omitempty"`
}

// Claim makes n private to a writer, or returns ErrFenced. It may be repeated. n is
// the writer's first number, or one above the last that it claimed.
func (l Ledger) Claim(ctx context.Context, n int64, owner Owner) error {
	err := l.Tree.PublishRecord(ctx, format.NewStageDir(n), format.ClaimDir(n), owner, func(ctx context.Context) error {
		if n == owner.Opened {
			return l.Tree.CheckSameRoot(ctx)
		}
		_, err := l.CheckOwner(ctx, owner)
		return err
	})
	if errors.Is(err, atomicfs.ErrTaken) {
		return format.ErrFenced
	}
	if err == nil {
		return l.checkClaimWon(ctx, n, owner)
	}
	if errors.Is(err, format.ErrFenced) {
		return err
	}
	// A rival's prune may have swept the stage.
	ctx, cancel := atomicfs.AfterFailure(ctx, err)
	defer cancel()
	if held, listErr := l.Slots.listNumbersHeld(ctx); listErr == nil && held.highest() > n {
		return format.ErrFenced
	}
	return fmt.Errorf("claim checkpoint %d: %w", n, err)
}

// checkClaimWon looks for what a published claim does not rule out.
func (l Ledger) checkClaimWon(ctx context.Context, n int64, owner Owner) error {
	if err := l.withdrawIfEmptied(ctx, n, owner); err != nil {
		return err
	}
	held, err := l.Slots.listNumbersHeld(ctx)
	switch {
	case err != nil || held.highest() <= n && last(held.folders) < n:
		return err
	case held.highest() > n:
		return format.ErrFenced
	}
	// A checkpoint that was copied in has no claim to protect it.
	slot, err := l.Slots.Read(ctx, n)
	if slot.isFinal() {
		return format.ErrFenced
	}
	return err
}

// withdrawIfEmptied takes back a claim that was on its way to an object store while
// the root was emptied. With rename that cannot happen, as its stage went too.
func (l Ledger) withdrawIfEmptied(ctx context.Context, n int64, owner Owner) error {
	if l.Tree.HasRename() {
		return nil
	}
	err := l.Tree.CheckSameRoot(ctx)
	if !errors.Is(err, atomicfs.ErrEmptied) {
		return err
	}
	var claimant Owner
	if readErr := l.Tree.ReadRecord(ctx, format.ClaimDir(n), &claimant); readErr != nil || claimant != owner {
		return err
	}
	return errors.Join(err, l.Tree.FS.Remove(ctx, format.ClaimDir(n)))
}

// CheckOwner returns the highest claim, or ErrFenced unless that is owner's.
func (l Ledger) CheckOwner(ctx context.Context, owner Owner) (int64, error) {
	n, current, err := l.readHighestClaim(ctx)
	if err == nil && current.Writer == owner.Writer {
		return n, nil
	}
	// A claim goes only after a higher one has come, but a listing that races
	// with both may show neither. Not seeing our own is as bad as seeing theirs.
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return 0, err
	}
	if err := l.Tree.CheckSameRoot(ctx); errors.Is(err, atomicfs.ErrEmptied) {
		return 0, err
	}
	return 0, format.ErrFenced
}

func (l Ledger) readHighestClaim(ctx context.Context) (n int64, owner Owner, err error) {
	claims, err := l.Slots.listClaims(ctx)
	if err != nil {
		return 0, Owner{}, err
	}
	err = l.Tree.ReadRecord(ctx, format.ClaimDir(last(claims)), &owner)
	return last(claims), owner, err
}

// CurrentOwner returns the owner of the highest claim, or ErrNotExist.
func (l Ledger) CurrentOwner(ctx context.Context) (Owner, error) {
	_, owner, err := l.readHighestClaim(ctx)
	return owner, err
}

// IsFenced reports whether the root is known not to be owner's any more. It may run
// beside owner's own claims, which can make the highest one vanish under it.
func (l Ledger) IsFenced(ctx context.Context, owner Owner) bool {
	ctx, cancel := wait.Briefly(ctx)
	defer cancel()
	current, err := l.CurrentOwner(ctx)
	if errors.Is(err, fs.ErrNotExist) {
		return errors.Is(l.Tree.CheckSameRoot(ctx), atomicfs.ErrEmptied)
	}
	return err == nil && current.Writer != owner.Writer
}

// BlameFence makes a failure match ErrFenced if owner is fenced, since a newer
// writer's prune makes files vanish under an older one.
func (l Ledger) BlameFence(ctx context.Context, owner Owner, failure error) error {
	if failure == nil || errors.Is(failure, format.ErrFenced) || fs.IsTransient(failure) || !l.IsFenced(ctx, owner) {
		return failure
	}
	return fmt.Errorf("%w: %w", format.ErrFenced, failure)
}
