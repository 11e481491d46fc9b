package checkpoint

import (
	"context"
	"errors"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/grace"
	"github.com/ckpt/ckpt/health"
)

// possibleBase returns the previous save, if the next may build on it.
func (s *Saver) possibleBase(hasContinuer bool) *commit.Save {
	if s.previous != nil && (s.options.Incremental || s.options.Deltas || hasContinuer) {
		return s.previous.save
	}
	return nil
}

// chooseBase returns what the next save may refer to, or nil for a full save. That
// is always the newest checkpoint, which no prune deletes. If it has looked and found
// none, the error is ErrNoCheckpoint.
func (s *Saver) chooseBase(ctx context.Context, previous *commit.Save, hasContinuer, isToTier bool) (base *format.Manifest, c *commit.Chain, err error) {
	c = new(commit.Chain)
	if previous != nil && !previous.Chain.HasEnded() {
		base, c = previous.Receipt, previous.Chain
	} else if s.mayAdopt && (s.options.Incremental || hasContinuer) {
		base, err = s.adoptInTime(ctx, isToTier)
	}
	if err != nil && !errors.Is(err, ErrNoCheckpoint) && isToTier && ctx.Err() == nil {
		s.store.logger().Warn("saving in full, since the newest checkpoint cannot be read", "error", err)
		err = nil // an outage must not stop a save to a tier
	}
	s.mayAdopt = false
	// Going by numbers makes all ranks end a chain together, whatever each has seen.
	period := int64(s.options.MaxChain) + 1
	// The scan of a delta would not see the values that it keeps of a diverged base.
	if base == nil || base.Health.Is(health.Diverged) || (base.Number-1)/period != (s.writer.Next()-1)/period {
		return nil, new(commit.Chain), err
	}
	return base, c, nil
}

// adoptInTime is adoptNewest, which must not make a save to a tier wait out an outage.
func (s *Saver) adoptInTime(ctx context.Context, isToTier bool) (base *format.Manifest, err error) {
	ctx, end := s.clock.Bound(ctx)
	defer end(&err)
	if isToTier {
		var stop func()
		ctx, stop = grace.WhileMoving(ctx)
		defer stop()
	}
	return s.adoptNewest(ctx)
}

// adoptNewest returns this rank's shares of the newest checkpoint, or nil if they
// are damaged. An incremental save reads them whole: a job that fell
// back past them is likely to save the very same chunks again.
func (s *Saver) adoptNewest(ctx context.Context) (*format.Manifest, error) {
	rank := s.writer.Group.Rank
	c, err := s.store.Inspect(ctx, Newest)
	if errors.Is(err, ErrCorrupt) || errors.Is(err, ErrIncompatible) {
		return nil, nil
	}
	if err != nil || c.Info.Problem != nil {
		return nil, err
	}
	receipt := *c.manifest
	receipt.Health = c.Info.Health
	receipt.Shares = slices.DeleteFunc(slices.Clone(receipt.Shares), func(share format.Share) bool { return share.Rank != rank })
	if !s.options.Incremental {
		return &receipt, nil // a delta takes no chunks, and rank 0 looks for the files
	}
	var files []*chunk.File
	for _, share := range receipt.Shares {
		files = append(files, c.Source(share.Part).shareOf(rank).stored.Objects()...)
	}
	damage, err := chunk.Verify(ctx, files)
	if len(damage) > 0 {
		s.store.markDamaged(ctx, s.writer.Ledger, receipt.Number)
	}
	if len(damage) > 0 || err != nil {
		return nil, err
	}
	for i, share := range receipt.Shares {
		receipt.Shares[i].Files, err = c.Source(share.Part).shareOf(rank).stored.Records(ctx)
		if err != nil {
			return nil, err
		}
	}
	return &receipt, nil
}

// makeFull frees a capture from a base that has turned out to be damaged. A delta has
// to be captured again, which fails with cause once training has gone on.
func (s *Saver) makeFull(ctx context.Context, p *Pending, c *capture, cause error) error {
	p.save.Chain.End()
	c.Base = nil
	if c.hasDelta && c.async {
		return cause
	}
	p.save.Chain = new(commit.Chain)
	if !c.hasDelta {
		return nil
	}
	c.release()
	return s.snapshotParts(ctx, c, nil)
}
