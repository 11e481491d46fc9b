package ledger

import (
	"context"
	"path"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

// In an object store, a checkpoint whose manifest has been deleted by mistake looks like a
// save that never finished. A witness tells them apart: an empty file that is put beside the
// manifest after the commit. It names the root, in case it lands after that was emptied.
const witnessPrefix = ".committed."

// leaveWitness may fail, since the commit stands without it.
func (l Ledger) leaveWitness(ctx context.Context, n int64) {
	ctx, cancel := wait.Briefly(ctx)
	defer cancel()
	_ = fs.Touch(ctx, l.Tree.FS, path.Join(format.CheckpointDir(n), witnessPrefix+l.Tree.Identity))
}

// wasCommitted reports whether folder n of an object store holds data that a witness or a
// pin vouches for, and that no prune has begun to delete.
func (s Slots) wasCommitted(ctx context.Context, n int64) (bool, error) {
	hasData, witnessedRoots, err := s.listRemains(ctx, n)
	if !hasData || err != nil {
		return false, err
	}
	marks, err := readMarks(ctx, s.tree.FS)
	if err != nil || marks.isDoomed(n) {
		return false, err
	}
	if !marks.IsPinned(n) {
		if len(witnessedRoots) == 0 {
			return false, nil
		}
		now, err := s.tree.Identify(ctx)
		if err != nil || !slices.Contains(witnessedRoots, now.Identity) {
			return false, err
		}
	}
	// A prune removes its doomed mark after the data, and may have done both by now.
	hasData, _, err = s.listRemains(ctx, n)
	return hasData, err
}

func (s Slots) listRemains(ctx context.Context, n int64) (hasData bool, witnessedRoots []string, _ error) {
	entries, err := s.tree.FS.List(ctx, format.CheckpointDir(n))
	for _, entry := range entries {
		if root, isWitness := strings.CutPrefix(entry.Name, witnessPrefix); isWitness {
			witnessedRoots = append(witnessedRoots, root)
		} else {
			hasData = true
		}
	}
	return hasData, witnessedRoots, err
}
