package ledger

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

// An Owner is the record in a claim: the writer that holds the number.
type Owner struct {
	Writer string `json:"writer"`
	Opened int64  `json:"opened"` // the first number that this writer claimed
	Launch string `json:"launch,omitempty"`
}

// Open claims a number above all others for a new writer, and makes sure that no
// earlier writer can commit any more.
func (l Ledger) Open(ctx context.Context, launch string) (Owner, error) {
	owner := Owner{Writer: uuid.NewString(), Launch: launch}
	for {
		free, err := l.firstFreeNumber(ctx)
		if err != nil {
			return Owner{}, err
		}
		owner.Opened = free
		err = l.Claim(ctx, free, owner)
		if errors.Is(err, format.ErrFenced) {
			continue
		}
		if err != nil {
			return Owner{}, err
		}
		return owner, l.fenceClaimsBelow(ctx, free)
	}
}

// OpenForCopy is Open for a copy of m, which keeps its number if it can. It claims
// under m's UUID, so that a later try finds the claim again along with the files
// written under it.
func (l Ledger) OpenForCopy(ctx context.Context, m *format.Manifest) (Owner, error) {
	inUse, err := l.listNumbersInUse(ctx)
	if err != nil {
		return Owner{}, err
	}
	current, err := l.CurrentOwner(ctx)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return Owner{}, err
	}
	owner := Owner{Writer: m.UUID, Opened: max(m.Number, inUse.highest()+1)}
	if current.Writer == m.UUID && current.Opened == inUse.highest() {
		owner = current
	}
	if err := l.Claim(ctx, owner.Opened, owner); err != nil {
		return Owner{}, err
	}
	return owner, l.fenceClaimsBelow(ctx, owner.Opened)
}

// Claim makes n private to a writer, or returns ErrFenced. It may be repeated.
func (l Ledger) Claim(ctx context.Context, n int64, owner Owner) error {
	err := l.PublishRecord(ctx, format.NewStageDir(n), format.ClaimDir(n), owner)
	if errors.Is(err, ErrTaken) {
		return format.ErrFenced
	}
	inUse, listErr := l.listNumbersInUse(ctx)
	switch {
	case listErr == nil && inUse.highest() > n:
		return format.ErrFenced
	case err != nil:
		return fmt.Errorf("claim checkpoint %d: %w", n, err)
	case listErr != nil || last(inUse.folders) < n:
		return listErr
	}
	// A checkpoint that was copied in has no claim to protect it.
	slot, err := l.ReadSlot(ctx, n)
	if slot.isFinal() {
		return format.ErrFenced
	}
	return err
}

// firstFreeNumber also steps past another program's file that has a checkpoint's name.
func (l Ledger) firstFreeNumber(ctx context.Context) (int64, error) {
	inUse, err := l.listNumbersInUse(ctx)
	if err != nil {
		return 0, err
	}
	highest := inUse.highest()
	_, files, err := fs.ListNames(ctx, l.FS, ".")
	for _, name := range files {
		text, hasPrefix := strings.CutPrefix(name, format.CheckpointPrefix)
		if n, ok := format.ParseNumber(text); ok && hasPrefix {
			highest = max(highest, n)
		}
	}
	return highest + 1, err
}

// fenceClaimsBelow seals every claim below n that is not committed.
func (l Ledger) fenceClaimsBelow(ctx context.Context, n int64) error {
	if err := l.probeExclusiveCreate(ctx, n); err != nil {
		return err
	}
	claims, err := l.listClaims(ctx)
	if err != nil {
		return err
	}
	for _, lower := range claims {
		if lower >= n {
			break
		}
		if _, err := l.sealUnlessCommitted(ctx, lower); err != nil {
			return err
		}
		if err := l.FS.Remove(ctx, format.ClaimDir(lower)); err != nil {
			return err
		}
	}
	return nil
}

// probeExclusiveCreate refuses an object store on which two writers could both win.
func (l Ledger) probeExclusiveCreate(ctx context.Context, n int64) error {
	if l.hasRename() {
		return nil
	}
	for range attempts { // a rival's prune may sweep the probe between the two creates
		name := format.NewStageDir(n)
		if err := fs.Touch(ctx, l.FS, name); err != nil {
			return err
		}
		second := fs.WriteFile(ctx, l.FS, name, nil)
		if second != nil && !errors.Is(second, fs.ErrExist) {
			return second
		}
		if err := l.FS.Remove(ctx, name); err != nil || second != nil {
			return err
		}
	}
	return fmt.Errorf("%s ignores conditional creates (If-None-Match), so commits to it would not be safe", l.FS)
}

// checkStillHighest returns ErrFenced once a number above n has been claimed.
func (l Ledger) checkStillHighest(ctx context.Context, n int64) error {
	// A claim goes only after a higher one has come, but a listing that races
	// with both may show neither. Not seeing our own is as bad as seeing theirs.
	claims, err := l.listClaims(ctx)
	if err == nil && last(claims) != n {
		return format.ErrFenced
	}
	return err
}

// CurrentOwner returns the owner of the highest claim, or ErrNotExist.
func (l Ledger) CurrentOwner(ctx context.Context) (Owner, error) {
	claims, err := l.listClaims(ctx)
	if err != nil {
		return Owner{}, err
	}
	var owner Owner
	err = l.ReadRecord(ctx, format.ClaimDir(last(claims)), &owner)
	return owner, err
}

// IsFenced reports whether the highest claim is known to be another writer's.
func (l Ledger) IsFenced(ctx context.Context, owner Owner) bool {
	current, err := l.CurrentOwner(ctx)
	return err == nil && current.Writer != owner.Writer
}
