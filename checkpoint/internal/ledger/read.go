package ledger

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/parallel"
)

// A Slot is what the store holds under one number: a checkpoint, a tombstone or nothing.
type Slot struct {
	Number   int64
	Manifest *format.Manifest
	// Unreadable says why a checkpoint has no Manifest. It matches ErrCorrupt or
	// ErrIncompatible.
	Unreadable error
	sealed     bool
}

// IsCheckpoint reports whether the number was committed.
func (s Slot) IsCheckpoint() bool { return s.Manifest != nil || s.Unreadable != nil }

// IsSameCheckpoint reports whether s, read later than earlier, still holds that checkpoint.
func (s Slot) IsSameCheckpoint(earlier Slot) bool {
	if s.Manifest != nil && earlier.Manifest != nil {
		return s.Manifest.UUID == earlier.Manifest.UUID
	}
	return s.IsCheckpoint()
}

func (s Slot) isFinal() bool { return s.sealed || s.IsCheckpoint() }

// ReadSlot returns what n holds. Its error is only ever trouble in reading.
func (l Ledger) ReadSlot(ctx context.Context, n int64) (Slot, error) {
	name := format.ManifestPath(n)
	// A folder without a manifest is damage, unless it came or went in between.
	for range 2 {
		data, err := l.readSmallFile(ctx, name)
		switch {
		case err == nil && string(data) == format.Tombstone:
			return Slot{Number: n, sealed: true}, nil
		case err == nil:
			m, err := format.Decode(n, data)
			return Slot{Number: n, Manifest: m, Unreadable: err}, nil
		case errors.Is(err, syscall.EBADMSG):
			return Slot{Number: n, Unreadable: format.Corruptf("%s: %v", name, err)}, nil
		case !errors.Is(err, fs.ErrNotExist):
			return Slot{}, err
		case !l.hasRename():
			return Slot{Number: n}, nil
		}
		if exists, err := fs.Exists(ctx, l.FS, format.CheckpointDir(n)); !exists {
			return Slot{Number: n}, err
		}
	}
	return Slot{Number: n, Unreadable: format.Corruptf("%s is missing", name)}, nil
}

// ReadCheckpoint is ReadSlot, but returns ErrNoCheckpoint unless n is committed.
func (l Ledger) ReadCheckpoint(ctx context.Context, n int64) (Slot, error) {
	slot, err := l.ReadSlot(ctx, n)
	if err == nil && !slot.IsCheckpoint() {
		err = fmt.Errorf("%w numbered %d in %s", format.ErrNoCheckpoint, n, l.FS)
	}
	return slot, err
}

// ReadAncestor returns the manifest of the ancestor of child that has the UUID id.
func (l Ledger) ReadAncestor(ctx context.Context, child *format.Manifest, id string) (*format.Manifest, error) {
	n := child.NumberOf(id)
	slot, err := l.ReadSlot(ctx, n)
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

// ReadNewest returns the highest checkpoint that is not in skip, or the zero Slot.
func (l Ledger) ReadNewest(ctx context.Context, skip []int64) (Slot, error) {
	var lastListing []int64
	lastPick := int64(-1)
	for {
		listing, err := l.listFolders(ctx)
		if err != nil {
			return Slot{}, err
		}
		candidates := slices.DeleteFunc(slices.Clone(listing), func(n int64) bool { return slices.Contains(skip, n) })
		pick, err := l.readLastCommitted(ctx, candidates)
		if err != nil {
			return Slot{}, err
		}
		if pick.IsCheckpoint() && pick.Number == last(candidates) {
			return pick, nil
		}
		// What was passed over may have been pruned in favour of something newer,
		// so believe the result only once it repeats.
		if pick.Number == lastPick && slices.Equal(listing, lastListing) {
			return pick, nil
		}
		lastListing, lastPick = listing, pick.Number
	}
}

func (l Ledger) readLastCommitted(ctx context.Context, numbers []int64) (Slot, error) {
	for _, n := range slices.Backward(numbers) {
		slot, err := l.ReadSlot(ctx, n)
		if err != nil || slot.IsCheckpoint() {
			return slot, err
		}
	}
	return Slot{}, nil
}

// ReadAll passes every checkpoint to visit, one at a time and in no order.
func (l Ledger) ReadAll(ctx context.Context, visit func(Slot)) error {
	var visiting sync.Mutex
	found := false
	// A prune may replace all that were listed with a newer one.
	for try := 0; try < attempts && !found; try++ {
		numbers, err := l.listFolders(ctx)
		if err != nil || len(numbers) == 0 {
			return err
		}
		err = parallel.Each(ctx, parallelReads, len(numbers), func(ctx context.Context, i int) error {
			slot, err := l.ReadSlot(ctx, numbers[i])
			if slot.IsCheckpoint() {
				visiting.Lock()
				defer visiting.Unlock()
				found = true
				visit(slot)
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}
