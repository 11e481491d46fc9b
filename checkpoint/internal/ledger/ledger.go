// Package ledger owns the commit protocol of docs/protocol.md: which writer holds a
// number, whether that number is a checkpoint, and when it may be deleted. It reads
// manifests and never a checkpoint's data.
//
// It guarantees that a number is committed or sealed at most once, that no earlier
// writer commits once [Ledger.Open] has returned, and that a crash at any point
// leaves each checkpoint whole or absent. None of that depends on a clock.
//
//	publish.go    the one primitive: a record appears for exactly one of any rivals
//	identity.go   telling a root from the same place after it was emptied
//	open.go       becoming the writer, and fencing earlier ones
//	probe.go      refusing a store on which two rivals could both win
//	claim.go      taking a number, and who owns the root
//	commit.go     publishing a manifest, or sealing its number with a tombstone
//	rollback.go   going back to an older checkpoint, and what that abandons
//	witness.go    telling a deleted manifest from one that was never published
//	read.go       what a number holds
//	newest.go     which checkpoints are the newest, at a cost that does not grow with age
//	memory.go     sparing a writer's prunes from reading a record twice
//	present.go    whether the objects that a manifest lists are there
//	marks.go      pins, and marks of damage
//	annotate.go   metrics and labels that are added after the commit
//	notes.go      which writers may have left saves in a cache
//	census.go     a prune's first steps: seal and list
//	delete.go     its next: delete a checkpoint, unless it has just become wanted
//	sweep.go      a prune's last step: remove what failed saves left
package ledger

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
)

// parallelReads bounds the small requests in flight for one operation.
const parallelReads = 12

// A Ledger is the protocol's view of one root.
type Ledger struct {
	FS fs.FS
	// Root, if set, is the root's identity. Once the root has another, or none, calls
	// that would publish or remove something return ErrFenced.
	Root string
	// Memory, if set, is used in place of reading a manifest or annotation again.
	Memory *Memory
}

func (l Ledger) hasRename() bool {
	_, ok := l.FS.(fs.DirFS)
	return ok
}

// listNumbers returns the sorted numbers that folders in dir carry after prefix.
func (l Ledger) listNumbers(ctx context.Context, dir, prefix string) ([]int64, error) {
	entries, err := l.FS.List(ctx, dir)
	if err != nil {
		return nil, fmt.Errorf("list checkpoints in %s: %w", l.FS, err)
	}
	return parseNumbers(slices.DeleteFunc(entries, func(entry fs.Entry) bool { return !entry.IsDir }), prefix), nil
}

func parseNumbers(entries []fs.Entry, prefix string) (numbers []int64) {
	for _, entry := range entries {
		text, hasPrefix := strings.CutPrefix(entry.Name, prefix)
		if n, ok := format.ParseNumber(text); ok && hasPrefix {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers
}

func (l Ledger) listClaims(ctx context.Context) ([]int64, error) {
	return l.listNumbers(ctx, format.ClaimsDir, "")
}

func (l Ledger) listFolders(ctx context.Context) ([]int64, error) {
	return l.listNumbers(ctx, ".", format.CheckpointPrefix)
}

// numbersInUse holds two lists in ascending order.
type numbersInUse struct{ claims, folders []int64 }

func (u numbersInUse) highest() int64 { return max(last(u.claims), last(u.folders)) }

func union(a, b []int64) []int64 {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// listNumbersInUse lists claims first: a claim goes only after its folder has
// appeared, so no number slips between the two lists.
func (l Ledger) listNumbersInUse(ctx context.Context) (numbersInUse, error) {
	claims, err := l.listClaims(ctx)
	if err != nil {
		return numbersInUse{}, err
	}
	folders, err := l.listFolders(ctx)
	return numbersInUse{claims, folders}, err
}

// listNumbersHeld leaves out a folder above the highest claim that holds only data.
// The writer of a root that has since been emptied leaves such folders in an object
// store, and they must not fence this root's writer.
func (l Ledger) listNumbersHeld(ctx context.Context) (numbersInUse, error) {
	inUse, err := l.listNumbersInUse(ctx)
	for err == nil && !l.hasRename() && len(inUse.claims) > 0 && last(inUse.folders) > last(inUse.claims) {
		slot, err := l.ReadSlot(ctx, last(inUse.folders))
		if err != nil || slot.isFinal() {
			return inUse, err
		}
		inUse.folders = inUse.folders[:len(inUse.folders)-1]
	}
	return inUse, err
}

func last(numbers []int64) int64 {
	if len(numbers) == 0 {
		return 0
	}
	return numbers[len(numbers)-1]
}
