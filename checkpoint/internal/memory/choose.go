package memory

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/slots"
	"github.com/ckpt/ckpt/health"
)

// This file decides which saves to memory a job may go on from. It does no I/O.

// A location is a slot on some host.
type location struct {
	Host int    `json:"host"`
	Slot string `json:"slot"`
}

// A found is all that the hosts hold of one save.
type found struct {
	id    slots.ID
	place slots.Place
	// These are by rank. A receipt is nil if no host has that share.
	receipts  []*format.Manifest
	locations [][]location
}

// collect takes what each host holds, and returns the saves, newest first.
func collect(byHost [][]slots.Held) (saves []*found) {
	byID := map[slots.ID]*found{}
	for host, held := range byHost {
		for _, h := range held {
			f, ranks := byID[h.ID], h.Receipt.WorldSize
			if f == nil {
				f = &found{id: h.ID, place: h.Place, receipts: make([]*format.Manifest, ranks), locations: make([][]location, ranks)}
				byID[h.ID], saves = f, append(saves, f)
			}
			if h.Rank < 0 || h.Rank >= len(f.receipts) {
				continue
			}
			// Ranks learn of a commit at different times.
			f.place.Committed, f.place.Next = max(f.place.Committed, h.Place.Committed), min(f.place.Next, h.Place.Next)
			f.receipts[h.Rank], f.locations[h.Rank] = h.Receipt, append(f.locations[h.Rank], location{host, h.Slot})
		}
	}
	slices.SortStableFunc(saves, func(a, b *found) int { return b.id.Compare(a.id) })
	return saves
}

// follows reports whether nothing has been committed since the save was made, apart from its writer's
// earlier saves, and nothing that it came after is gone. head is the root's last checkpoint or rollback.
func (f *found) follows(head ledger.Slot) bool {
	if head.Number == f.place.Head {
		return f.place.Committed <= f.place.Head
	}
	if head.Record() == nil {
		return false
	}
	// A cached save keeps its UUID when a later writer uploads it under another number.
	for n := f.place.Next - 1; n >= max(f.id.Opened, f.place.Committed); n-- {
		if head.Record().UUID == commit.UUIDOf(f.id.Writer, n) {
			return true
		}
	}
	return false
}

func (f *found) hasDiverged() bool {
	return slices.ContainsFunc(f.receipts, func(r *format.Manifest) bool { return r != nil && r.Health.Is(health.Diverged) })
}

// merge returns the save's manifest, or why it has none.
func (f *found) merge() (*format.Manifest, error) {
	if rank := slices.Index(f.receipts, nil); rank >= 0 {
		return nil, fmt.Errorf("no host has a sound copy of rank %d's share of step %d", rank, f.id.Step)
	}
	m, err := format.Merge(f.receipts)
	if err != nil {
		return nil, fmt.Errorf("the shares of step %d do not make a checkpoint: %w", f.id.Step, err)
	}
	return m, nil
}

// A candidate is a whole save that a job may go on from.
type candidate struct {
	ID       slots.ID         `json:"id"`
	Manifest *format.Manifest `json:"manifest"`
	// Locations are by rank.
	Locations [][]location `json:"locations"`
}

// choose returns the candidates among saves, newest first. If there is none although the store is behind, it says why.
func choose(saves []*found, head ledger.Slot) (candidates []candidate, whyNone string) {
	for _, f := range saves {
		if !f.follows(head) {
			continue
		}
		// The step before a poisoned one is no way back: the cause is most likely in it already.
		if f.hasDiverged() && len(candidates) == 0 {
			return nil, fmt.Sprintf("training had diverged by step %d", f.id.Step)
		}
		if f.hasDiverged() {
			break
		}
		m, err := f.merge()
		if err != nil {
			whyNone = cmp.Or(whyNone, err.Error())
			continue
		}
		candidates = append(candidates, candidate{f.id, m, f.locations})
	}
	if len(candidates) > 0 {
		return candidates, ""
	}
	return nil, whyNone
}
