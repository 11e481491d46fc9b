package checkpoint

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// A chain is a full checkpoint and those that build on it.
type chain struct{ broken atomic.Bool }

// chooseBase returns what the next save may refer to, or nil for a full save. That
// is always the newest checkpoint, which no prune deletes.
func (s *Saver) chooseBase(ctx context.Context) (base *format.Manifest, c *chain, err error) {
	c = new(chain)
	if p := s.previous; p != nil && !p.chain.broken.Load() && (s.options.Incremental || s.options.Deltas) {
		base, c = p.receipt, p.chain
	} else if s.mayAdopt {
		base, err = s.store.adoptNewest(ctx, s.group.Rank)
	}
	s.mayAdopt = false
	// Going by numbers makes all ranks end a chain together, whatever each has seen.
	period := int64(s.options.MaxChain) + 1
	if base == nil || (base.Number-1)/period != (s.next-1)/period {
		return nil, new(chain), err
	}
	return base, c, nil
}

// adoptNewest returns one rank's shares of the newest checkpoint, or nil if there
// is none or they are damaged. It reads them whole: a job that fell back past them
// is likely to save the very same chunks again.
func (s Store) adoptNewest(ctx context.Context, rank int) (*format.Manifest, error) {
	c, err := s.Inspect(ctx, Newest)
	if errors.Is(err, ErrNoCheckpoint) || errors.Is(err, ErrCorrupt) || errors.Is(err, ErrIncompatible) {
		return nil, nil
	}
	if err != nil || c.Info.Problem != nil {
		return nil, err
	}
	receipt := *c.manifest
	receipt.Shares = slices.DeleteFunc(slices.Clone(receipt.Shares), func(share format.Share) bool { return share.Rank != rank })
	var files []*chunk.File
	for _, share := range receipt.Shares {
		files = append(files, c.Source(share.Part).shareOf(rank).chunkFiles()...)
	}
	damage, err := chunk.Verify(ctx, files)
	if len(damage) > 0 {
		s.markDamaged(ctx, receipt.Number)
	}
	if len(damage) > 0 || err != nil {
		return nil, err
	}
	return &receipt, nil
}
