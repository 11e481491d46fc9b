package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// A recovery is the cached saves that a restarted job uploads before it goes on.
// Their old numbers have been sealed, so they get new ones.
type recovery struct {
	UUIDs []string `json:"uuids,omitempty"`
	// Numbers locates their ancestors that are in the store already.
	Numbers map[string]int64 `json:"numbers,omitempty"`
	// Newest is the UUID of the store's newest checkpoint.
	Newest string `json:"newest,omitempty"`
}

func notUploaded(entries []cacheEntry) []string {
	var ids []string
	for _, e := range entries {
		if !e.uploaded {
			ids = append(ids, e.Own.UUID)
		}
	}
	return ids
}

// planRecovery picks, from rank 0's entries, the last writer's saves that every rank
// offers, unless another writer has committed since.
func planRecovery(ctx context.Context, store Store, opened int64, entries []cacheEntry, offers [][]string) (plan recovery, err error) {
	var newest slot
	for damaged := []int64(nil); damaged == nil || errors.Is(newest.unreadable, ErrCorrupt); {
		var n int64
		if n, newest, err = store.newest(ctx, damaged); err != nil {
			return plan, err
		}
		damaged = append(damaged, n)
	}
	var newestWriter string
	if newest.manifest != nil {
		plan.Newest, newestWriter = newest.manifest.UUID, newest.manifest.Writer
	}
	// A higher claim than ours means that the root was emptied to start afresh.
	entries = slices.DeleteFunc(slices.Clone(entries), func(e cacheEntry) bool { return e.Opened >= opened })
	if len(entries) == 0 || newest.unreadable != nil {
		return plan, nil
	}
	latest := entries[len(entries)-1]
	if plan.Newest != latest.Follows && newestWriter != latest.Own.Writer {
		return plan, nil
	}
	entries = entries[1+slices.IndexFunc(entries, func(e cacheEntry) bool { return e.Own.UUID == plan.Newest }):]

	for _, e := range entries {
		lacksIt := func(offer []string) bool { return !slices.Contains(offer, e.Own.UUID) }
		if e.Own.Writer == latest.Own.Writer && e.Own.WorldSize == len(offers) && !slices.ContainsFunc(offers, lacksIt) {
			plan.UUIDs = append(plan.UUIDs, e.Own.UUID)
		}
	}
	if len(plan.UUIDs) > 0 && newest.manifest != nil {
		// A save refers only to the one before it and to that one's ancestors.
		plan.Numbers = map[string]int64{plan.Newest: newest.manifest.Number}
		for _, a := range newest.manifest.Ancestors {
			plan.Numbers[a.UUID] = a.Number
		}
	}
	return plan, nil
}

func (s *Saver) recover(ctx context.Context, plan recovery, entries []cacheEntry) error {
	s.cache.follows = plan.Newest
	for _, e := range entries {
		if e.Opened >= s.owner.Opened {
			if err := s.cache.store.discard(ctx, e.dir()); err != nil {
				return err
			}
		}
		if !slices.Contains(plan.UUIDs, e.Own.UUID) {
			if !e.uploaded && e.Own.UUID != plan.Newest {
				s.store.warn("not uploading a cached checkpoint: the store has moved on, or a rank lacks it", "step", e.Own.Status.Step)
			}
			continue
		}
		own, err := renumber(e.Own, s.next, plan.Numbers)
		s.next++
		if _, err = s.upload(ctx, s.commits.begin(), e, own, err); errors.Is(err, ErrCorrupt) {
			s.store.warn("a cached checkpoint cannot be recovered", "step", own.Status.Step, "error", err)
			continue
		} else if err != nil {
			return fmt.Errorf("upload the cached checkpoint of step %d: %w", own.Status.Step, err)
		}
		if plan.Numbers == nil {
			plan.Numbers = map[string]int64{}
		}
		plan.Numbers[own.UUID], s.cache.follows = own.Number, own.UUID
	}
	return nil
}
