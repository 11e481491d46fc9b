// Package ledger owns the commit protocol of docs/protocol.md: which writer holds a
// number, whether that number is a checkpoint, and when it may be deleted. It reads
// manifests and never a checkpoint's data.
//
// It guarantees that a number is committed or sealed at most once, that no earlier
// writer commits once [Ledger.Open] has returned, and that a crash at any point
// leaves each checkpoint whole or absent. None of that depends on a clock.
//
// A [Ledger] does what decides a number's fate: open (open.go), claim (claim.go), and commit
// or seal (commit.go, rollback.go). The other types each have one job beside that:
//
//	Slots         what a number holds, and which checkpoints are the newest
//	Objects       whether the files that a manifest lists are there
//	Marks         pins, holds and marks of damage
//	Annotations   metrics and labels that are added after the commit
//	Notes         which writers may have left saves in a cache
//	Census        a prune's steps: seal and list, delete, and sweep
package ledger

import (
	"context"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/fs"
)

// parallelReads bounds the small requests in flight for one operation.
const parallelReads = 12

// attempts bounds the tries at a step that a rival can disturb.
const attempts = 3

// A Ledger is the protocol's view of one root.
type Ledger struct {
	Tree        atomicfs.Tree
	Slots       Slots
	Objects     Objects
	Marks       Marks
	Annotations Annotations
	Notes       Notes
}

// New returns the Ledger of the root in tree. memory, if not nil, is used in place of
// reading a manifest or an annotation again.
func New(tree atomicfs.Tree, memory *Memory) Ledger {
	slots := Slots{tree, memory}
	marks := Marks{tree, slots}
	return Ledger{tree, slots, Objects{slots}, marks, Annotations{tree, slots, marks}, Notes{tree, slots}}
}

// Establish returns a writer's Ledger, bound to the root's identity. A new root is given one.
func Establish(ctx context.Context, root fs.FS) (Ledger, error) {
	tree, err := atomicfs.Tree{FS: root}.Establish(ctx)
	return New(tree, nil), err
}
