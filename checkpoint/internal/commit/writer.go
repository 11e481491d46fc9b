// Package commit takes one save of all ranks through the protocol, in two rounds: agree on the
// step and claim its number, and then join the ranks' receipts and publish the manifest. Whoever
// writes the files in between, a Saver or a tier, uses the same steps.
//
// A receipt is a manifest with only one rank's shares. Rank 0 alone claims and publishes.
package commit

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/trainstatus"
)

// A Writer is one rank's side of the job that has opened a root. It numbers the job's saves.
type Writer struct {
	Ledger  ledger.Ledger // bound to the root as it was opened
	Owner   ledger.Owner
	Group   collective.Group
	Recheck Recheck

	// The Saver's calls use calls and next, one call at a time.
	calls *collective.Lane
	next  int64
	// claimed belongs to the one commit that is under way.
	claimed int64
	fenced  atomic.Bool
	// committed is the last number that this rank knows the writer to have committed.
	committed atomic.Int64
}

// NewWriter returns the Writer of a group that has opened root as owner.
func NewWriter(group collective.Group, root ledger.Ledger, owner ledger.Owner) *Writer {
	group = group.AsWriter(root, owner)
	return &Writer{Ledger: root, Owner: owner, Group: group, calls: group.NewLane("commits"), next: owner.Opened, claimed: owner.Opened}
}

// BeginCall starts the rounds of a save, load or rollback. Every rank must begin every call,
// even one that has failed already, to stay in step with the others.
func (w *Writer) BeginCall() *collective.Operation { return w.calls.Begin() }

// Next returns the number of the next save.
func (w *Writer) Next() int64 { return w.next }

// Advance uses up the Next number.
func (w *Writer) Advance() { w.next++ }

// Claimed returns the highest number that this rank has claimed.
func (w *Writer) Claimed() int64 { return w.claimed }

// NoteCommit takes the number of a checkpoint or a rollback that the store has.
func (w *Writer) NoteCommit(n int64) { w.committed.Store(n) }

// Committed returns the last number of NoteCommit, or 0. Any goroutine may call it.
func (w *Writer) Committed() int64 { return w.committed.Load() }

// UUIDOf returns the UUID of the save that a writer has begun as number n. It stays if the save is numbered anew.
func UUIDOf(writer string, n int64) string {
	return uuid.NewSHA1(uuid.Nil, fmt.Append(nil, writer, n)).String()
}

// NoteFailure remembers an ErrFenced, which is final.
func (w *Writer) NoteFailure(err error) {
	if errors.Is(err, format.ErrFenced) {
		w.fenced.Store(true)
	}
}

// WasFenced reports whether a call has failed with ErrFenced.
func (w *Writer) WasFenced() bool { return w.fenced.Load() }

// A Save is one rank's side of a checkpoint that is being made.
type Save struct {
	Op       *collective.Operation
	Receipt  *format.Manifest
	Chain    *Chain
	HasDelta bool
	// Health is that of all ranks' shares once a tier has the save, or this rank's if they could not meet.
	Health health.Report
	// IsLast means that the job stops after this save.
	IsLast bool
}

// BeginSave begins a call, and drafts the receipt of the Next number. All ranks derive the same UUID for it.
func (w *Writer) BeginSave(status trainstatus.Status) *Save {
	return &Save{Op: w.BeginCall(), Chain: new(Chain), Receipt: &format.Manifest{
		Version:   format.Version,
		Number:    w.next,
		UUID:      UUIDOf(w.Owner.Writer, w.next),
		Writer:    w.Owner.Writer,
		Time:      time.Now().UTC(),
		Status:    status.Clone(),
		WorldSize: w.Group.WorldSize,
	}}
}

// Committed records that the store has the save.
func (s *Save) Committed(summary format.Summary) { s.Chain.add(summary, s.Receipt, s.HasDelta) }

// Fail keeps later saves from building on this one, and returns err with the save's number.
func (s *Save) Fail(err error) error {
	s.Chain.End()
	return fmt.Errorf("save checkpoint %d: %w", s.Receipt.Number, err)
}
