package tier

import (
	"context"
	"errors"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
)

// A Recovery is the cached saves that a restarted job uploads before it goes on.
// Their old numbers have been sealed, so they get new ones.
type Recovery struct {
	UUIDs []string `json:"uuids,omitempty"`
	// Numbers locates their ancestors that are in the store already.
	Numbers map[string]int64 `json:"numbers,omitempty"`
	// Newest is the UUID of the store's newest checkpoint.
	Newest string `json:"newest,omitempty"`
}

// Offer returns the UUIDs of the entries that are not uploaded.
func Offer(entries []Entry) []string {
	var ids []string
	for _, e := range entries {
		if !e.Uploaded {
			ids = append(ids, e.Receipt.UUID)
		}
	}
	return ids
}

// PlanRecovery picks, from rank 0's entries, the last writer's saves that every rank
// offers, unless another writer has committed since.
func PlanRecovery(ctx context.Context, l ledger.Ledger, opened int64, entries []Entry, offers [][]string) (plan Recovery, err error) {
	newest, err := readNewestUndamaged(ctx, l)
	if err != nil {
		return plan, err
	}
	var newestWriter string
	if newest.Manifest != nil {
		plan.Newest, newestWriter = newest.Manifest.UUID, newest.Manifest.Writer
	}
	// A higher claim than ours means that the root was emptied to start afresh.
	entries = slices.DeleteFunc(slices.Clone(entries), func(e Entry) bool { return e.Opened >= opened })
	if len(entries) == 0 || newest.Unreadable != nil {
		return plan, nil
	}
	latest := entries[len(entries)-1]
	if plan.Newest != latest.Follows && newestWriter != latest.Receipt.Writer {
		return plan, nil
	}
	entries = entries[1+slices.IndexFunc(entries, func(e Entry) bool { return e.Receipt.UUID == plan.Newest }):]

	for _, e := range entries {
		lacksIt := func(offer []string) bool { return !slices.Contains(offer, e.Receipt.UUID) }
		if e.Receipt.Writer == latest.Receipt.Writer && e.Receipt.WorldSize == len(offers) && !slices.ContainsFunc(offers, lacksIt) {
			plan.UUIDs = append(plan.UUIDs, e.Receipt.UUID)
		}
	}
	if len(plan.UUIDs) > 0 && newest.Manifest != nil {
		// A save refers only to the one before it and to that one's ancestors.
		plan.Numbers = map[string]int64{plan.Newest: newest.Number}
		for _, a := range newest.Manifest.Ancestors {
			plan.Numbers[a.UUID] = a.Number
		}
	}
	return plan, nil
}

func readNewestUndamaged(ctx context.Context, l ledger.Ledger) (ledger.Slot, error) {
	var damaged []int64
	for {
		slot, err := l.ReadNewest(ctx, damaged)
		if err != nil || !errors.Is(slot.Unreadable, format.ErrCorrupt) {
			return slot, err
		}
		damaged = append(damaged, slot.Number)
	}
}
