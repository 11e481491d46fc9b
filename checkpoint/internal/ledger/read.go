package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/parallel"
)

// A Slot is what the store holds under one number: a checkpoint, a rollback, a
// tombstone or nothing.
type Slot struct {
	Number   int64
	Manifest *format.Manifest
	// Unreadable says why a checkpoint has no Manifest. It matches ErrCorrupt or
	// ErrIncompatible.
	Unreadable error
	Rollback   *format.Manifest
	sealed     bool
}

// IsCheckpoint reports whether a checkpoint was committed under the number.
func (s Slot) IsCheckpoint() bool { return s.Manifest != nil || s.Unreadable != nil }

// IsSameCheckpoint reports whether s, read later than earlier, still holds that checkpoint.
func (s Slot) IsSameCheckpoint(earlier Slot) bool {
	if s.Manifest != nil && earlier.Manifest != nil {
		return s.Manifest.UUID == earlier.Manifest.UUID
	}
	return s.IsCheckpoint()
}

func (s Slot) isCommitted() bool { return s.IsCheckpoint() || s.Rollback != nil }

func (s Slot) isFinal() bool { return s.sealed || s.isCommitted() }

// Record returns the manifest of a checkpoint or a rollback, or nil.
func (s Slot) Record() *format.Manifest { return cmp.Or(s.Manifest, s.Rollback) }

// Slots reads what the numbers of a root hold. It never writes.
type Slots struct {
	tree   atomicfs.Tree
	memory *Memory
}

// Read returns what n holds. Its error is only ever trouble in reading.
func (s Slots) Read(ctx context.Context, n int64) (Slot, error) {
	if slot, ok, err := s.recall(ctx, n); ok || err != nil {
		return slot, err
	}
	slot, err := s.readManifest(ctx, n)
	if errors.Is(slot.Unreadable, format.ErrCorrupt) {
		return s.rescueRollback(ctx, slot)
	}
	return slot, err
}

func (s Slots) readManifest(ctx context.Context, n int64) (Slot, error) {
	name := format.ManifestPath(n)
	// A committed folder without a manifest is damage, unless it came or went in between.
	for range 2 {
		data, err := s.tree.ReadSmallFile(ctx, name)
		switch {
		case err == nil && string(data) == format.Tombstone:
			return Slot{Number: n, sealed: true}, nil
		case err == nil:
			slot := decodeSlot(n, data)
			s.memory.rememberSlot(slot, len(data))
			return slot, nil
		case errors.Is(err, syscall.EBADMSG):
			return Slot{Number: n, Unreadable: format.Corruptf("%s: %v", name, err)}, nil
		case !errors.Is(err, fs.ErrNotExist):
			return Slot{}, err
		}
		if isExpected, err := s.expectsManifest(ctx, n); !isExpected {
			return Slot{Number: n}, err
		}
	}
	return slotWithoutManifest(n), nil
}

func (s Slots) expectsManifest(ctx context.Context, n int64) (bool, error) {
	if s.tree.HasRename() {
		return fs.Exists(ctx, s.tree.FS, format.CheckpointDir(n))
	}
	return s.wasCommitted(ctx, n)
}

func slotWithoutManifest(n int64) Slot {
	return Slot{Number: n, Unreadable: format.Corruptf("%s is missing", format.ManifestPath(n))}
}

func decodeSlot(n int64, data []byte) Slot {
	m, err := format.Decode(n, data)
	if err == nil && m.RollbackTo != 0 {
		return Slot{Number: n, Rollback: m}
	}
	return Slot{Number: n, Manifest: m, Unreadable: err}
}

// ReadExpected is Read for a number that is said to hold a checkpoint. It does not
// believe a lookup that failed on this host before the commit.
func (s Slots) ReadExpected(ctx context.Context, n int64) (Slot, error) {
	slot, err := s.Read(ctx, n)
	if err != nil || slot.isFinal() || !s.tree.HasRename() {
		return slot, err
	}
	if _, err := s.listFolders(ctx); err != nil { // NFS believes a failed lookup until then
		return Slot{}, err
	}
	return s.Read(ctx, n)
}

// Reveal makes NFS forget the lookups of these checkpoints that failed on this host before their
// commits. It comes before a read of their files, which would take such a failure for damage.
func (s Slots) Reveal(ctx context.Context, numbers []int64) error {
	if !s.tree.HasRename() {
		return nil
	}
	for _, n := range numbers {
		exists, err := fs.Exists(ctx, s.tree.FS, format.CheckpointDir(n))
		if err != nil {
			return err
		}
		if !exists {
			_, err := s.listFolders(ctx)
			return err
		}
	}
	return nil
}

// ReadCheckpoint is ReadExpected, but returns ErrNoCheckpoint unless n is committed.
func (s Slots) ReadCheckpoint(ctx context.Context, n int64) (Slot, error) {
	slot, err := s.ReadExpected(ctx, n)
	if err == nil && !slot.IsCheckpoint() {
		err = fmt.Errorf("%w numbered %d in %s", format.ErrNoCheckpoint, n, s.tree.FS)
	}
	return slot, err
}

// ReadAncestor returns the manifest of the ancestor of child that has the UUID id.
func (s Slots) ReadAncestor(ctx context.Context, child *format.Manifest, id string) (*format.Manifest, error) {
	n := child.NumberOf(id)
	slot, err := s.ReadExpected(ctx, n)
	switch {
	case err != nil:
		return nil, err
	case slot.Unreadable != nil:
		return nil, slot.Unreadable
	case slot.Manifest == nil || slot.Manifest.UUID != id:
		return nil, format.Corruptf("%s, the base of %s, is missing", format.CheckpointDir(n), format.CheckpointDir(child.Number))
	}
	return slot.Manifest, nil
}

// ReadAll passes every checkpoint to visit, one at a time and in no order, and returns
// the rollbacks.
func (s Slots) ReadAll(ctx context.Context, visit func(Slot)) (rollbacks Rollbacks, err error) {
	var visiting sync.Mutex
	found := false
	// A prune may replace all that were listed with a newer one.
	for try := 0; try < attempts && !found; try++ {
		numbers, err := s.listFolders(ctx)
		if err != nil || len(numbers) == 0 {
			return nil, err
		}
		rollbacks = nil
		err = parallel.Each(ctx, parallelReads, len(numbers), func(ctx context.Context, i int) error {
			slot, err := s.Read(ctx, numbers[i])
			visiting.Lock()
			defer visiting.Unlock()
			if slot.Rollback != nil {
				rollbacks = rollbacks.With(slot.Number, slot.Rollback.RollbackTo)
			}
			if slot.IsCheckpoint() {
				found = true
				visit(slot)
			}
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return rollbacks, nil
}
