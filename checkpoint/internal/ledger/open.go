package ledger

import (
	"context"
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/foreign"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

// Open claims a number above all others for a new writer, and makes sure that no
// earlier writer can commit any more.
func (l Ledger) Open(ctx context.Context, launch string) (Owner, error) {
	owner := Owner{Writer: uuid.NewString(), Launch: launch}
	findFree := l.guessFreeNumber
	for {
		free, err := findFree(ctx)
		if err != nil {
			return Owner{}, err
		}
		findFree = l.firstFreeNumber
		owner.Opened = free
		err = l.Claim(ctx, free, owner)
		if errors.Is(err, format.ErrFenced) && !errors.Is(err, atomicfs.ErrEmptied) {
			continue
		}
		if err != nil {
			return Owner{}, err
		}
		return owner, l.takeOver(ctx, owner)
	}
}

// OpenForCopy is Open for a copy of m, which keeps its number if it can. It claims
// under m's UUID, so that a later try finds the claim again along with the files
// written under it.
func (l Ledger) OpenForCopy(ctx context.Context, m *format.Manifest) (Owner, error) {
	inUse, err := l.Slots.listNumbersInUse(ctx)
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
	return owner, l.takeOver(ctx, owner)
}

// guessFreeNumber goes by the claims alone if it can, which spares a listing of the root.
// Claim makes that listing anyway, and fails if the guess was wrong.
func (l Ledger) guessFreeNumber(ctx context.Context) (int64, error) {
	claims, err := l.Slots.listClaims(ctx)
	if err != nil {
		return 0, err
	}
	if len(claims) > 0 {
		if isTaken, err := fs.Exists(ctx, l.Tree.FS, format.CheckpointDir(last(claims)+1)); !isTaken {
			return last(claims) + 1, err
		}
	}
	return l.firstFreeNumber(ctx)
}

// firstFreeNumber also steps past another program's file that has a checkpoint's name.
func (l Ledger) firstFreeNumber(ctx context.Context) (int64, error) {
	claims, err := l.Slots.listClaims(ctx)
	if err != nil {
		return 0, err
	}
	entries, err := l.Tree.FS.List(ctx, ".")
	return max(last(claims), last(parseNumbers(entries, format.CheckpointPrefix))) + 1, err
}

func (l Ledger) takeOver(ctx context.Context, owner Owner) error {
	err := l.Tree.Probe(ctx, owner.Opened, func(ctx context.Context) error { return l.checkStillHighest(ctx, owner, owner.Opened) })
	if err == nil {
		err = l.sealClaimsBelow(ctx, owner.Opened)
	}
	return l.BlameFence(ctx, owner, err)
}

// sealClaimsBelow seals every claim below n that is not committed.
func (l Ledger) sealClaimsBelow(ctx context.Context, n int64) error {
	claims, err := l.Slots.listClaims(ctx)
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
		// The claim is only litter now. It may be another user's, or a rival may be
		// removing it too, and neither must keep a job from starting.
		if err := l.Tree.Remove(ctx, format.ClaimDir(lower)); fs.IsTransient(err) || errors.Is(err, atomicfs.ErrEmptied) {
			return err
		}
	}
	return nil
}

// CheckRoot refuses to make a new root, in which training would start afresh, of a folder
// that is a checkpoint or holds another program's.
func CheckRoot(ctx context.Context, fsys fs.FS, allowForeign bool) error {
	if err := checkNotACheckpoint(ctx, fsys); err != nil || allowForeign {
		return err
	}
	return foreign.Check(ctx, fsys)
}

func checkNotACheckpoint(ctx context.Context, fsys fs.FS) error {
	if !strings.HasPrefix(path.Base(fsys.String()), format.CheckpointPrefix) {
		return nil
	}
	dirs, files, err := fs.ListNames(ctx, fsys, ".")
	if slices.Contains(files, format.ManifestFile) && !slices.ContainsFunc(dirs, format.IsReserved) {
		return errors.New("it is one checkpoint; the root is the folder above it")
	}
	return err
}
