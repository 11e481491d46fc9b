package checkpoint

import (
	"context"
	"errors"
	"fmt"
)

// commit is one rank's side of a save: rank 0 claims the number, every rank writes
// its files and sends own as a receipt, and rank 0 publishes and prunes. A rank that
// has failed already passes that on instead.
func (s *Saver) commit(ctx context.Context, r *rounds, own *manifest, failed error, write func(dir string) error) (Info, error) {
	if s.fenced.Load() {
		return Info{}, ErrFenced
	}
	type intent struct{ Number, Step int64 }
	_, err := decide(ctx, r, intent{own.Number, own.Status.Step}, failed, func(intents []intent) (struct{}, error) {
		for rank, theirs := range intents {
			if theirs != intents[0] {
				return struct{}{}, fmt.Errorf("rank %d is saving step %d as checkpoint %d, and rank 0 step %d as checkpoint %d",
					rank, theirs.Step, theirs.Number, intents[0].Step, intents[0].Number)
			}
		}
		return struct{}{}, s.claimThrough(ctx, own.Number)
	})
	var info Info
	if err == nil {
		info, err = s.writeAndPublish(ctx, r, own, write)
	}
	if errors.Is(err, ErrFenced) {
		s.fenced.Store(true)
	}
	if err == nil && r.Rank == 0 {
		if _, err := (&pruner{Store: s.store, policy: s.options.Keep, known: s.known}).run(ctx); err != nil {
			s.store.warn("the checkpoint is saved, but pruning failed", "number", own.Number, "error", err)
		}
	}
	return info, err
}

// claimThrough skips no number: one of them may be a newer writer's, whom this
// writer must not overtake.
func (s *Saver) claimThrough(ctx context.Context, n int64) error {
	for ; s.claimed < n; s.claimed++ {
		if err := s.store.claim(ctx, s.claimed+1, s.owner); err != nil {
			return err
		}
	}
	return nil
}

func (s *Saver) writeAndPublish(ctx context.Context, r *rounds, own *manifest, write func(dir string) error) (Info, error) {
	writeErr := write(s.store.dataDir(own))
	info, err := decide(ctx, r, own, writeErr, func(receipts []*manifest) (Info, error) {
		m := mergeReceipts(receipts)
		if err := checkSharedState(m); err != nil {
			return Info{}, err
		}
		return s.store.describe(m.Number, slot{manifest: m}), s.store.commit(ctx, m)
	})
	if err == nil {
		return info, nil
	}
	if _, ok := errors.AsType[unanswered](err); ok && writeErr == nil {
		return Info{}, fmt.Errorf("%w: %w", ErrUnknownOutcome, err)
	}
	if r.Rank == 0 && !errors.Is(err, ErrUnknownOutcome) {
		ctx, cancel := linger(ctx)
		defer cancel()
		s.store.abandon(ctx, own)
		// A newer writer's prune makes files vanish under this one.
		if !errors.Is(err, ErrFenced) && s.checkOwner(ctx) != nil {
			err = fmt.Errorf("%w: %w", ErrFenced, err)
		}
	}
	return Info{}, err
}

// mergeReceipts takes the status from rank 0.
func mergeReceipts(receipts []*manifest) *manifest {
	m := *receipts[0]
	m.Shares, m.Ancestors = []shareRecord{}, nil
	for _, receipt := range receipts {
		m.Shares = append(m.Shares, receipt.Shares...)
		for _, a := range receipt.Ancestors {
			if m.numberOf(a.UUID) == 0 {
				m.Ancestors = append(m.Ancestors, a)
			}
		}
	}
	return &m
}

// checkSharedState refuses a checkpoint of which each rank wrote only its part of
// something that the others do not have.
func checkSharedState(m *manifest) error {
	holders := map[[2]string]int{}
	for _, share := range m.Shares {
		holders[[2]string{share.Part, share.Shared}]++
	}
	for _, share := range m.Shares {
		if count := holders[[2]string{share.Part, share.Shared}]; share.Shared != "" && count != m.WorldSize {
			return fmt.Errorf("part %q has state that all ranks must share, but only %d of %d have the same as rank %d; save what differs as shards",
				share.Part, count, m.WorldSize, share.Rank)
		}
	}
	return nil
}

// abandon frees the files of a checkpoint that will never be published.
func (s Store) abandon(ctx context.Context, m *manifest) {
	var err error
	if s.hasRename() {
		err = s.FS.Remove(ctx, s.dataDir(m))
	} else {
		err = s.removeData(ctx, m.Number)
	}
	if err != nil {
		s.warn("could not remove a failed save; the next prune will", "number", m.Number, "error", err)
	}
}
