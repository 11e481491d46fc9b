package memory

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"path"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/slots"
	"github.com/ckpt/ckpt/fs"
)

// A note is a record in the root that says which saves to memory a restart may take. Only the
// note of the last writer counts. A fenced writer goes on saving to memory, as it makes no call
// to the store. But its successor's note names only those saves that it had found when it opened.
//
// The zero note allows none.
type note struct {
	Writer    string     `json:"writer,omitempty"`
	Inherited []slots.ID `json:"inherited,omitempty"`
}

func (n note) allows(id slots.ID) bool {
	return n.Writer != "" && id.Writer == n.Writer || slices.Contains(n.Inherited, id)
}

func notePath(opened int64) string { return path.Join(format.MemoryNotesDir, format.Number(opened)) }

// listNotes returns the first claims of the writers before owner that have a note, in ascending order.
func listNotes(ctx context.Context, root ledger.Ledger, owner ledger.Owner) (earlier []int64, _ error) {
	entries, err := root.Tree.FS.List(ctx, format.MemoryNotesDir)
	for _, entry := range entries {
		if opened, ok := format.ParseNumber(entry.Name); ok && opened < owner.Opened {
			earlier = append(earlier, opened)
		}
	}
	slices.Sort(earlier)
	return earlier, err
}

func readLastNote(ctx context.Context, root ledger.Ledger, earlier []int64) (last note, _ error) {
	if len(earlier) == 0 {
		return note{}, nil
	}
	data, err := root.Tree.ReadSmallFile(ctx, path.Join(notePath(slices.Max(earlier)), format.RecordFile))
	if errors.Is(err, fs.ErrNotExist) || err == nil && json.Unmarshal(data, &last) != nil {
		return note{}, nil // its writer has just closed, or it is damaged
	}
	return last, err
}

// leaveNote replaces the earlier notes. The first check proves that what the note names was found before
// any successor claimed, and the second that a successor will see the note.
func leaveNote(ctx context.Context, root ledger.Ledger, owner ledger.Owner, n note, earlier []int64) error {
	checkOwner := func(ctx context.Context) error {
		_, err := root.CheckOwner(ctx, owner)
		return err
	}
	if err := root.Tree.PublishRecord(ctx, format.NewStageDir(owner.Opened), notePath(owner.Opened), n, checkOwner); err != nil {
		return root.BlameFence(ctx, owner, err)
	}
	if err := checkOwner(ctx); err != nil {
		return err
	}
	for _, opened := range earlier {
		_ = root.Tree.Remove(ctx, notePath(opened)) // it no longer counts
	}
	return nil
}

// MayHoldSaves reports whether the last writer may have left saves in memory. It writes nothing.
func MayHoldSaves(ctx context.Context, root ledger.Ledger) (bool, error) {
	all, err := listNotes(ctx, root, ledger.Owner{Opened: math.MaxInt64})
	if err != nil {
		return false, err
	}
	last, err := readLastNote(ctx, root, all)
	return last.Writer != "", err
}

// GiveUp keeps every restart from the saves to memory of the writers before owner.
func GiveUp(ctx context.Context, root ledger.Ledger, owner ledger.Owner) (lost []string, _ error) {
	earlier, err := listNotes(ctx, root, owner)
	if err != nil || len(earlier) == 0 {
		return nil, err
	}
	last, err := readLastNote(ctx, root, earlier)
	if err != nil {
		return nil, err
	}
	if last.Writer != "" {
		lost = []string{"the last job may have left newer saves in memory, which this one gives up, as it has no folder for them"}
	}
	return lost, leaveNote(ctx, root, owner, note{}, earlier)
}

// withdrawNote is for a writer that has left nothing in memory. Its note stays beside an
// earlier one that could not be removed, which would otherwise count again.
func withdrawNote(ctx context.Context, root ledger.Ledger, owner ledger.Owner) {
	if earlier, err := listNotes(ctx, root, owner); err == nil && len(earlier) == 0 {
		_ = root.Tree.Remove(ctx, notePath(owner.Opened)) // or the next writer may warn for nothing
	}
}
