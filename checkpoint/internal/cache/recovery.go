package cache

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
)

// An Offer is what one rank's cache can give a restarted job.
type Offer struct {
	// Writers used this very cache, and nothing of theirs is known to be missing.
	Writers []string `json:"writers,omitempty"`
	// Steps holds the step of each save that is not uploaded, by UUID.
	Steps map[string]int64 `json:"steps,omitempty"`
}

// Offer sums up l for rank 0.
func (l Leftovers) Offer() Offer {
	offer := Offer{Steps: map[string]int64{}}
	for _, writer := range l.writers {
		offer.Writers = append(offer.Writers, writer.Writer)
	}
	for _, e := range l.Entries {
		if !e.uploaded {
			offer.Steps[e.Receipt.UUID] = e.Receipt.Status.Step
		}
	}
	return offer
}

// A Restart is what rank 0 knows when a job opens a root.
type Restart struct {
	notes []ledger.CacheNote
	// newest is the store's newest checkpoint or rollback whose manifest is not damaged.
	newest       ledger.Slot
	isStoreEmpty bool
	entries      []Entry // rank 0's
	offers       []Offer // none for a job without a cache
}

// ReadRestart reads what the store says about earlier writers' caches.
func ReadRestart(ctx context.Context, l ledger.Ledger, owner ledger.Owner, left Leftovers, offers []Offer) (*Restart, error) {
	notes, err := l.Notes.Read(ctx, owner)
	var removals []ledger.Removal
	if err == nil && len(left.Offer().Steps) > 0 {
		removals, err = l.Notes.ReadRemovals(ctx)
	}
	r := &Restart{notes: notes, entries: markRemovedAsUploaded(left.Entries, notes, removals), offers: offers}
	if err != nil || len(notes)+len(offers) == 0 {
		return r, err
	}
	var damaged []int64
	for {
		r.newest, err = l.Slots.ReadHead(ctx, damaged)
		if err != nil || !errors.Is(r.newest.Unreadable, format.ErrCorrupt) {
			break
		}
		damaged = append(damaged, r.newest.Number)
	}
	r.isStoreEmpty = r.newest.Number == 0 && len(damaged) == 0
	return r, err
}

// markRemovedAsUploaded keeps a restart from undoing the removal of a checkpoint.
func markRemovedAsUploaded(entries []Entry, notes []ledger.CacheNote, removals []ledger.Removal) []Entry {
	entries = slices.Clone(entries)
	for i, e := range entries {
		isInNote := func(note ledger.CacheNote) bool { return slices.Contains(note.Removed, e.Receipt.UUID) }
		entries[i].uploaded = e.uploaded || slices.ContainsFunc(removals, e.isUndoneBy) || slices.ContainsFunc(notes, isInNote)
	}
	return entries
}

// isUndoneBy reports whether to recover e would undo a removal.
func (e Entry) isUndoneBy(removal ledger.Removal) bool {
	n := e.Receipt.Number
	switch {
	case e.Root == "": // the first release left no note, by which to see that a later writer has committed
		return n <= removal.Number
	case removal.UUID != "":
		return removal.UUID == e.Receipt.UUID
	}
	// Without a claim, the number may have gone to another writer.
	return n == removal.Number && (e.claimed || n == e.Opened) || slices.Contains(e.renumbered, removal.Number)
}

// A Recovery is the cached saves that a restarted job uploads before it goes on.
// Their old numbers have been sealed, so they get new ones.
type Recovery struct {
	UUIDs []string `json:"uuids,omitempty"`
	// Numbers locates the newest checkpoint and its ancestors, which an earlier
	// recovery may have numbered anew.
	Numbers map[string]int64 `json:"numbers,omitempty"`
	// Newest is the UUID of the store's newest checkpoint.
	Newest string `json:"newest,omitempty"`
}

// PlanRecovery picks the last caching writer's saves that every rank still has.
//
// A writer in an outage cannot tell that it is fenced. So once another has opened
// the root without recovering them, only saves that were claimed are trusted.
func (r *Restart) PlanRecovery() Recovery {
	plan := Recovery{Numbers: map[string]int64{}}
	if m := r.newest.Record(); m != nil {
		plan.Newest, plan.Numbers[m.UUID] = m.UUID, m.Number
		for _, a := range m.Ancestors {
			plan.Numbers[a.UUID] = a.Number
		}
	}
	note, ok := r.lastCachingWriter()
	if !ok || r.newest.Unreadable != nil || r.wasClearedAfter(note) {
		return plan
	}
	for _, e := range r.strandedSaves(note) {
		if e.Receipt.WorldSize == len(r.offers) && (!note.Lost || e.claimed) {
			plan.UUIDs = append(plan.UUIDs, e.Receipt.UUID)
		}
	}
	return plan
}

func (r *Restart) lastCachingWriter() (note ledger.CacheNote, ok bool) {
	if n := len(r.notes); n > 0 {
		note, ok = r.notes[n-1], true
	}
	if unnoted, follows := r.unnotedWriter(); unnoted.Opened > note.Opened {
		return unnoted, follows
	}
	return note, ok
}

// unnotedWriter stands in for the note that the first release did not write. Its entries
// say which checkpoint they follow, and follows is whether that is still the newest.
func (r *Restart) unnotedWriter() (note ledger.CacheNote, follows bool) {
	if len(r.entries) == 0 || r.entries[len(r.entries)-1].Root != "" {
		return note, false
	}
	e, m := r.entries[len(r.entries)-1], r.newest.Record()
	follows = m == nil && e.Follows == "" || m != nil && (m.UUID == e.Follows || m.Writer == e.Receipt.Writer)
	return ledger.CacheNote{Writer: e.Receipt.Writer, Opened: e.Opened, First: math.MaxInt64}, follows
}

// wasClearedAfter reports whether someone has deleted all the checkpoints that a writer
// saw, presumably to start afresh.
func (r *Restart) wasClearedAfter(note ledger.CacheNote) bool {
	return r.isStoreEmpty && slices.ContainsFunc(r.entries, func(e Entry) bool {
		return e.Receipt.Writer == note.Writer && (e.uploaded || e.Follows != "")
	})
}

// isOvertaken reports whether another writer has committed since note's.
func (r *Restart) isOvertaken(note ledger.CacheNote) bool {
	m := r.newest.Record()
	return m != nil && m.Writer != note.Writer && m.Number >= note.First
}

// strandedSaves returns a writer's saves that are newer than the store, and that all
// its ranks may have acknowledged.
func (r *Restart) strandedSaves(note ledger.CacheNote) []Entry {
	entries := slices.DeleteFunc(slices.Clone(r.entries), func(e Entry) bool { return e.Receipt.Writer != note.Writer })
	if r.isOvertaken(note) {
		return nil
	}
	return slices.DeleteFunc(r.afterLastStored(entries), func(e Entry) bool {
		lacksIt := func(offer Offer) bool {
			step, ok := offer.Steps[e.Receipt.UUID]
			return !ok || step != e.Receipt.Status.Step
		}
		return e.Receipt.WorldSize == len(r.offers) && slices.ContainsFunc(r.offers, lacksIt)
	})
}

// afterLastStored returns those of one writer's entries that come after the last
// that has reached the store.
func (r *Restart) afterLastStored(entries []Entry) []Entry {
	var stored int64
	m := r.newest.Record()
	if m != nil && len(entries) > 0 && m.Writer == entries[0].Receipt.Writer {
		stored = m.Number
		// An earlier recovery gave it a new number.
		if i := slices.IndexFunc(entries, func(e Entry) bool { return e.Receipt.UUID == m.UUID }); i >= 0 {
			stored = entries[i].Receipt.Number
		}
	}
	for _, e := range entries {
		if e.uploaded {
			stored = max(stored, e.Receipt.Number)
		}
	}
	return slices.DeleteFunc(entries, func(e Entry) bool { return e.Receipt.Number <= stored })
}

// A Verdict says what became of an earlier writer's cached saves.
type Verdict struct {
	// Note is zero for a writer that left none.
	Note ledger.CacheNote
	// Loss describes the acknowledged saves that are, or may be, missing from the
	// store. It is empty if there are none.
	Loss string
}

// Judge gives a verdict on each earlier writer, given the UUID of the last save
// that the recovery committed, if any.
func (r *Restart) Judge(recovered string) []Verdict {
	verdicts := make([]Verdict, len(r.notes))
	for i, note := range r.notes {
		verdicts[i].Note = note
		isOvertaken := r.isOvertaken(note) || recovered != "" && i < len(r.notes)-1
		if !isOvertaken {
			verdicts[i].Loss = r.describeLoss(note, recovered)
		}
	}
	if note, follows := r.unnotedWriter(); follows {
		if loss := r.describeStranded(note, recovered); loss != "" {
			verdicts = append(verdicts, Verdict{Loss: loss})
		}
	}
	return verdicts
}

func (r *Restart) describeStranded(note ledger.CacheNote, recovered string) string {
	stranded := r.strandedSaves(note)
	if n := len(stranded); n > 0 && stranded[n-1].Receipt.UUID != recovered {
		return fmt.Sprintf("an earlier writer saved step %d to its cache, and that cannot be recovered", stranded[n-1].Receipt.Status.Step)
	}
	return ""
}

func (r *Restart) describeLoss(note ledger.CacheNote, recovered string) string {
	if loss := r.describeStranded(note, recovered); loss != "" {
		return loss
	}
	isOtherCache := func(offer Offer) bool { return !slices.Contains(offer.Writers, note.Writer) }
	if len(r.offers) == 0 || slices.ContainsFunc(r.offers, isOtherCache) {
		return "an earlier writer ended without finishing its uploads, and its cache is not here; any saves that only the cache held are missing"
	}
	return ""
}
