package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
)

// loadThroughCache is a load that also sees the saves that are not uploaded yet.
func (s *Saver) loadThroughCache(ctx context.Context, l loader, number int64) (info Info, err error) {
	l.copies, err = s.uploader.cache.Folders(ctx)
	if s.group.WorldSize > 1 {
		if err := s.finishCommonUploads(ctx, l.op, err); err != nil {
			return Info{}, err
		}
		l.stage = s.withSharedFetches(l.stage)
		defer s.uploader.cache.RemoveFetches()
		return l.load(ctx, number)
	}
	if err == nil && s.uploader.lag().Err == nil {
		err = s.uploader.drain(ctx)
	}
	if err != nil {
		return Info{}, err
	}
	var damage []error
	waiting := s.uploader.waiting()
	for _, up := range slices.Backward(waiting) {
		if number != Newest && number != up.number() {
			continue
		}
		c, err := s.openWaiting(ctx, up, waiting, l.copies)
		info, err := l.restore(ctx, c, err)
		if err == nil {
			info.Uploading, info.Skipped = true, damage
			return info, nil
		}
		err = fmt.Errorf("load checkpoint %d from the cache: %w", up.number(), err)
		if number != Newest || !errors.Is(err, ErrCorrupt) {
			return Info{}, err
		}
		damage = append(damage, err)
		s.store.emit(Event{Kind: EventFallback, Number: up.number(), Err: err})
	}
	info, err = l.load(ctx, number)
	if errors.Is(err, ErrNoCheckpoint) && len(damage) > 0 {
		return Info{}, errors.Join(damage...)
	}
	info.Skipped = append(damage, info.Skipped...)
	return info, err
}

// withSharedFetches makes stage fetch only once what other ranks on this host want too.
func (s *Saver) withSharedFetches(stage stager) stager {
	return func(ctx context.Context, c *Checkpoint) (stagedParts, error) {
		// A rank that gives up on a neighbour must have time left to read for itself.
		patience := s.group.Timeout / 10
		if fetches := s.uploader.cache.ShareFetches(c.Info.WorldSize == s.group.WorldSize, patience); fetches != nil {
			c.reader.UseShortcut(fetches.Open)
		}
		return stage(ctx, c)
	}
}

// finishCommonUploads fails unless the store has the newest save that all ranks have.
// A rank may need the others' files, so ranks cannot load from their caches alone.
func (s *Saver) finishCommonUploads(ctx context.Context, op *collective.Operation, failed error) error {
	newest, err := collective.Decide(ctx, op, s.uploader.offer(), failed, func(queues [][]tier.Waiting) (int64, error) {
		if common := tier.Common(queues); len(common) > 0 {
			return common[len(common)-1].Number, nil
		}
		return 0, nil
	})
	if err != nil || newest == 0 {
		return err
	}
	for _, up := range s.uploader.waiting() {
		if up.number() != newest {
			continue
		}
		err = up.awaitTry(ctx)
		if isOver, failure := up.state(); err == nil && !isOver {
			err = fmt.Errorf("the newest save is not in the store yet: %v", failure) //nolint:errorlint // not a failure of the load's own
		}
	}
	return collective.Agree(ctx, op, err)
}

// openWaiting opens a lone writer's save from the cache.
func (s *Saver) openWaiting(ctx context.Context, up *upload, waiting []*upload, copies map[string]chunk.Folder) (*Checkpoint, error) {
	o := s.store.newChainOpener(copies)
	for _, other := range waiting {
		o.unstored[other.entry.Receipt.UUID] = other.entry.Receipt
	}
	return o.open(ctx, up.entry.Receipt)
}

// lostSavesAbove describes the acknowledged saves that a load of checkpoint n passed
// because they never reached the store.
func (s *Saver) lostSavesAbove(n int64) (lost []error) {
	if s.uploader != nil {
		if err := s.uploader.errBehind(n); err != nil {
			s.store.logger().Warn("skipping a save that is lost", "error", err)
			lost = append(lost, err)
		}
	}
	if n < s.first {
		lost = append(lost, s.inherited...)
	}
	return lost
}
