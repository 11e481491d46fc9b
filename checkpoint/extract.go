package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/localdir"
)

// ExtractOptions configure [Store.ExtractMatching].
type ExtractOptions struct {
	// Number picks a checkpoint. By default it is the newest that verifies.
	Number int64
	// Rank, if set, picks one rank's files. The others' are verified all the same, so
	// that every rank arrives at the same checkpoint.
	Rank *int
	// Merge puts the files of all ranks in one folder, as Dir.Merge does.
	Merge bool
}

// ExtractMatching writes a checkpoint's files, as they were saved, to a missing or empty
// local folder, all or nothing. If there are patterns, it reads only the files that match one.
//
// A checkpoint that is one Dir comes back as that folder. Otherwise each part gets a
// subfolder. Below that each of several ranks gets rank-NNNNN, and the base of a
// delta gets base.
//
// A pattern is a glob in which ** crosses folders. One with a slash is matched against the
// path below dir, and one without against each name in that path. A folder that matches
// brings all that is in it. A pattern that matches nothing is an ErrIncompatible.
func (s Store) ExtractMatching(ctx context.Context, dir string, options ExtractOptions, patterns ...string) (Info, error) {
	if err := localdir.CheckPatterns(patterns); err != nil {
		return Info{}, err
	}
	if options.Merge && options.Rank != nil {
		return Info{}, errors.New("pick one rank's files or merge all, not both")
	}
	if err := localdir.CheckOutsideRoot(dir, s.FS.String()); err != nil {
		return Info{}, err
	}
	ctx = s.watchRetries(ctx)
	stage := func(ctx context.Context, c *Checkpoint) (stagedParts, error) {
		tree, others, err := options.layOut(c)
		if err != nil {
			return nil, err
		}
		if len(patterns) > 0 {
			others, err = tree.KeepMatching(patterns, others)
			if err != nil {
				return nil, err
			}
		}
		c.meter.Expect(tree.Size())
		if damage, err := chunk.Verify(ctx, others); err != nil {
			return nil, err
		} else if len(damage) > 0 {
			return nil, errors.Join(damage...)
		}
		staged, err := stageTree(ctx, tree, dir)
		if err != nil {
			return nil, err
		}
		return stagedParts{staged}, nil
	}
	return s.timeLoad(ctx, options.Number, loader{store: s, op: collective.Alone(), stage: stage}.load)
}

// layOut returns the files to write, and those to verify only.
func (o ExtractOptions) layOut(c *Checkpoint) (tree *localdir.Tree, others []*chunk.File, err error) {
	if o.Rank != nil && (*o.Rank < 0 || *o.Rank >= c.Info.WorldSize) {
		return nil, nil, fmt.Errorf("it has no rank %d; its world size is %d", *o.Rank, c.Info.WorldSize)
	}
	tree = localdir.NewTree()
	parts := c.Parts()
	for _, part := range parts {
		shares := c.Source(part).Shares
		partDir := part
		if len(parts) == 1 && !slices.ContainsFunc(shares, func(s *Share) bool { return s.Kind != format.DirKind }) {
			partDir = "."
		}
		for _, share := range shares {
			dir := partDir
			if c.Info.WorldSize > 1 && o.Rank == nil && !o.Merge {
				dir = path.Join(dir, format.RankDir(share.Rank))
			}
			for ; share != nil; share, dir = share.Base, path.Join(dir, "base") {
				if o.Rank != nil && share.Rank != *o.Rank {
					others = append(others, share.stored.Objects()...)
				} else if err := addToTree(tree, dir, share); err != nil {
					return nil, nil, err
				}
			}
		}
	}
	return tree, others, nil
}
