package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/fs"
)

// Open makes the caller the writer of the root at fsys. From then on no earlier
// writer can commit. ctx bounds only this call.
func Open(ctx context.Context, fsys fs.FS, options Options) (*Saver, error) {
	s, err := open(ctx, fsys, options.withDefaults())
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", fsys, err)
	}
	return s, nil
}

func open(ctx context.Context, fsys fs.FS, options Options) (*Saver, error) {
	s := newSaver(ctx, fsys, options)
	if err := cmp.Or(s.group.Validate(), options.validate()); err != nil {
		return nil, err
	}
	var cached []tier.Entry
	var cacheErr error
	if s.cache != nil {
		cached, cacheErr = s.cache.Entries(ctx)
	}
	opening, err := collective.Join(ctx, s.group, tier.Offer(cached), cacheErr, func(offers [][]string) (opening, error) {
		return s.takeOverRoot(ctx, cached, offers)
	})
	if err != nil {
		return nil, err
	}
	s.owner, s.next, s.claimed = opening.Owner, opening.Owner.Opened, opening.Owner.Opened
	s.commits, s.steps = s.group.NewLane(s.owner, "commits"), s.group.NewLane(s.owner, "steps")
	if s.cache != nil {
		return s, s.recoverCache(ctx, opening.Recovery, cached)
	}
	return s, nil
}

func newSaver(ctx context.Context, fsys fs.FS, options Options) *Saver {
	store := Store{FS: fsys, Logger: options.Logger, Progress: options.Progress}
	ranks := options.Ranks
	s := &Saver{store: store, options: options, mayAdopt: options.Incremental, known: map[int64]Info{}}
	s.group = collective.Group{
		Rank: ranks.Rank, WorldSize: ranks.WorldSize, Launch: ranks.Launch, Timeout: ranks.Timeout,
		Ledger: store.ledger(), Logger: store.logger(),
	}
	s.background, s.abort = context.WithCancel(context.WithoutCancel(ctx))
	if options.CacheDir != "" {
		s.cache = tier.New(options.CacheDir, fsys, ranks.Rank, options.CacheSize, store.logger())
	}
	return s
}

type opening = collective.Opening[tier.Recovery]

// takeOverRoot runs on rank 0, once all ranks have joined.
func (s *Saver) takeOverRoot(ctx context.Context, cached []tier.Entry, offers [][]string) (opening, error) {
	owner, err := s.store.ledger().Open(ctx, s.group.Launch)
	if err != nil || s.cache == nil {
		return opening{Owner: owner}, err
	}
	recovery, err := tier.PlanRecovery(ctx, s.store.ledger(), owner.Opened, cached, offers)
	return opening{Owner: owner, Recovery: recovery}, err
}

// recoverCache uploads, under new numbers, the cached saves that the plan names.
func (s *Saver) recoverCache(ctx context.Context, plan tier.Recovery, entries []tier.Entry) error {
	s.follows = plan.Newest
	numbers := map[string]int64{}
	maps.Copy(numbers, plan.Numbers)
	for _, e := range entries {
		if e.Opened >= s.owner.Opened { // left by an emptied root
			if err := s.cache.Remove(ctx, e); err != nil {
				return err
			}
		}
		step := e.Receipt.Status.Step
		if !slices.Contains(plan.UUIDs, e.Receipt.UUID) {
			if !e.Uploaded && e.Receipt.UUID != plan.Newest {
				s.store.logger().Warn("not uploading a cached checkpoint: the store has moved on, or a rank lacks it", "step", step)
			}
			continue
		}
		receipt, err := e.Receipt.Renumber(s.next, numbers)
		s.next++
		_, err = s.upload(ctx, s.commits.Begin(), e, receipt, err)
		if errors.Is(err, ErrCorrupt) {
			s.store.logger().Warn("a cached checkpoint cannot be recovered", "step", step, "error", err)
			continue
		}
		if err != nil {
			return fmt.Errorf("upload the cached checkpoint of step %d: %w", step, err)
		}
		numbers[receipt.UUID], s.follows = receipt.Number, receipt.UUID
	}
	return nil
}
