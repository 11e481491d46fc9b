package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/internal/wait"
)

func (s *Saver) cacheOptions() tier.Options {
	return tier.Options{Dir: s.options.CacheDir, Rank: s.group.Rank, Size: s.options.CacheSize, Logger: s.store.logger()}
}

// openCache is the second half of Open for a job with a cache. It uploads what the
// last writer left there, and returns descriptions of what is lost.
func (s *Saver) openCache(ctx context.Context) (losses []string, err error) {
	cache, left, err := tier.Open(ctx, s.cacheOptions(), s.ledger, s.owner)
	var restart *tier.Restart // on rank 0
	plan, err := collective.Decide(ctx, s.commits.Begin(), left.Offer(), err, func(offers []tier.Offer) (_ tier.Recovery, err error) {
		restart, err = tier.ReadRestart(ctx, s.ledger, s.owner, left, offers)
		if err != nil {
			return tier.Recovery{}, err
		}
		return restart.PlanRecovery(), nil
	})
	if err != nil {
		return nil, err
	}
	recovered, err := s.recoverSaves(ctx, cache, plan, left.Entries)
	if err != nil {
		return nil, err
	}
	s.uploader = newUploader(s, cache, cmp.Or(recovered, plan.Newest))
	return collective.Decide(ctx, s.commits.Begin(), struct{}{}, nil, func([]struct{}) ([]string, error) {
		losses, err := recordVerdicts(ctx, s.ledger, restart.Judge(recovered))
		if err != nil {
			return nil, err
		}
		return losses, s.ledger.LeaveCacheNote(ctx, s.owner, s.cacheNote(s.next))
	})
}

// recoverSaves uploads the planned saves under new numbers, and returns the UUID of
// the last that it committed.
func (s *Saver) recoverSaves(ctx context.Context, cache *tier.Cache, plan tier.Recovery, entries []tier.Entry) (recovered string, err error) {
	numbers := map[string]int64{}
	maps.Copy(numbers, plan.Numbers)
	for _, e := range entries {
		if !slices.Contains(plan.UUIDs, e.Receipt.UUID) {
			continue
		}
		// An ancestor that no recovery has moved is where it was.
		for _, a := range e.Receipt.Ancestors {
			numbers[a.UUID] = cmp.Or(numbers[a.UUID], a.Number)
		}
		receipt, err := e.Receipt.Renumber(s.next, numbers)
		s.next++
		op := s.commits.Begin()
		err = s.agreeAndClaim(ctx, op, intent{Number: receipt.Number, Step: receipt.Status.Step}, err)
		if err == nil {
			_, err = s.commitFromCache(ctx, op, &transfer{cache: cache, entry: e}, receipt)
		}
		if isFinalFailure(err) {
			s.store.logger().Warn("a cached checkpoint cannot be recovered", "step", receipt.Status.Step, "error", err)
			continue
		}
		if err != nil {
			return "", fmt.Errorf("upload the cached checkpoint of step %d: %w", receipt.Status.Step, err)
		}
		numbers[receipt.UUID], recovered = receipt.Number, receipt.UUID
	}
	return recovered, nil
}

// giveUpCachedSaves is for a new owner that has no cache, and so can recover nothing.
func giveUpCachedSaves(ctx context.Context, root ledger.Ledger, owner ledger.Owner) (losses []string, err error) {
	restart, err := tier.ReadRestart(ctx, root, owner, tier.Leftovers{}, nil)
	if err != nil {
		return nil, err
	}
	return recordVerdicts(ctx, root, restart.Judge(""))
}

// recordVerdicts keeps the note of each writer whose saves are lost, so that every
// restart is told until a newer checkpoint is committed.
func recordVerdicts(ctx context.Context, root ledger.Ledger, verdicts []tier.Verdict) (losses []string, err error) {
	for _, v := range verdicts {
		switch {
		case v.Loss == "":
			err = root.RemoveCacheNote(ctx, v.Note)
		case v.Note.Writer == "":
			losses = append(losses, v.Loss)
		default:
			losses = append(losses, v.Loss)
			err = root.MarkCacheLost(ctx, v.Note)
		}
		// Another user's note must not keep a job from starting.
		if err != nil && !errors.Is(err, os.ErrPermission) {
			return nil, err
		}
	}
	return slices.Compact(losses), nil
}

func (s *Saver) cacheNote(first int64) ledger.CacheNote {
	return ledger.CacheNote{Writer: s.owner.Writer, Opened: s.owner.Opened, First: first}
}

// closeCache stops the uploads, and tells later writers if there is nothing to recover.
func (s *Saver) closeCache() {
	s.abort()
	s.uploader.running.Wait()
	if s.group.Rank != 0 || s.uploader.lag().Saves > 0 {
		return
	}
	ctx, cancel := wait.Briefly(context.Background())
	defer cancel()
	_ = s.ledger.RemoveCacheNote(ctx, s.cacheNote(s.first)) // or the next writer may warn for nothing
}
