package ledger

import (
	"context"
	"path"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// A Removal says that a checkpoint was removed on request while no newer one stayed. Its writer may
// never have learned of the commit, so a cache may still offer it. It is an empty file.
type Removal struct {
	Number int64
	// UUID is empty if the manifest was unreadable.
	UUID string
}

// AddRemoval comes before the checkpoint is deleted.
func (ns Notes) AddRemoval(ctx context.Context, removal Removal) error {
	name := format.Number(removal.Number)
	if removal.UUID != "" {
		name += "." + removal.UUID
	}
	return ns.tree.Touch(ctx, path.Join(format.RemovalsDir, name))
}

// ReadRemovals leaves out those that have failed to delete an unreadable checkpoint, which a
// cache may therefore still replace.
func (ns Notes) ReadRemovals(ctx context.Context) (removals []Removal, _ error) {
	entries, err := ns.tree.FS.List(ctx, format.RemovalsDir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		n, id, ok := format.CutNumber(entry.Name)
		if ok && id == "" {
			slot, err := ns.slots.Read(ctx, n)
			if err != nil {
				return nil, err
			}
			ok = !slot.IsCheckpoint()
		}
		if ok {
			removals = append(removals, Removal{n, id})
		}
	}
	return removals, nil
}
