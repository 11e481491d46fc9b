package ledger

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

// DataDir is where the files of checkpoint m are written before it is committed.
func (l Ledger) DataDir(m *format.Manifest) string {
	if l.Tree.HasRename() {
		return format.StageDir(m.Number, m.UUID)
	}
	return format.CheckpointDir(m.Number)
}

// CreateOnce makes a file in m's DataDir unless it is there. A name never holds part
// of a file, so two copies of one checkpoint can share the folder.
func (l Ledger) CreateOnce(ctx context.Context, m *format.Manifest, name string, size int64, write func(io.Writer) error) error {
	name = path.Join(l.DataDir(m), name)
	if exists, err := fs.Exists(ctx, l.Tree.FS, name); exists || err != nil {
		return err
	}
	dirFS, ok := l.Tree.FS.(fs.DirFS)
	if !ok {
		if err := l.Tree.FS.Create(ctx, name, size, write); !errors.Is(err, fs.ErrExist) {
			return err
		}
		return nil
	}
	scratch := format.NewStageDir(m.Number)
	if err := l.Tree.CreatePrivate(ctx, scratch, size, write); err != nil {
		return err
	}
	err := dirFS.Rename(ctx, scratch, name)
	if errors.Is(err, fs.ErrNotExist) { // perhaps a retry of a rename that had worked
		_, err = l.Tree.FS.Stat(ctx, name)
	}
	return err
}

// Commit publishes m, whose number owner has claimed and whose files are all
// in its DataDir. Unless the error matches ErrUnknownOutcome, a failed commit has
// not happened and never will.
func (l Ledger) Commit(ctx context.Context, owner Owner, m *format.Manifest) error {
	data, err := m.Encode()
	if err != nil {
		return err
	}
	err = l.Tree.Publish(ctx, atomicfs.Publication{
		Stage: l.DataDir(m), Dir: format.CheckpointDir(m.Number), File: format.ManifestFile, Data: data,
		Check: func(ctx context.Context) error { return l.checkStillHighest(ctx, owner, m.Number) },
	})
	if errors.Is(err, atomicfs.ErrTaken) {
		return format.ErrFenced
	}
	if err != nil || l.Tree.HasRename() {
		return err
	}
	if err := l.checkLandedInTime(wait.Linger(ctx), owner, m); err != nil {
		return err
	}
	l.leaveWitness(ctx, m.Number)
	return nil
}

func (l Ledger) checkStillHighest(ctx context.Context, owner Owner, n int64) error {
	highest, err := l.CheckOwner(ctx, owner)
	if err == nil && highest != n {
		return format.ErrFenced
	}
	return err
}

// checkLandedInTime guards an object store against a request that stalled until its
// number was sealed, swept and forgotten, or the root was emptied. That leaves a
// manifest without data, which is no commit.
func (l Ledger) checkLandedInTime(ctx context.Context, owner Owner, m *format.Manifest) error {
	err := l.checkStillHighest(ctx, owner, m.Number)
	if err == nil {
		return nil
	}
	ctx, cancel := atomicfs.AfterFailure(ctx, err)
	defer cancel()
	err = l.Tree.CheckSameRoot(ctx)
	if errors.Is(err, atomicfs.ErrEmptied) {
		return errors.Join(err, l.withdrawManifest(ctx, m))
	}
	if err == nil {
		err = l.Objects.CheckPresent(ctx, m)
	}
	if errors.Is(err, format.ErrCorrupt) {
		return fmt.Errorf("%w: %w", format.ErrUnknownOutcome, format.ErrFenced)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", format.ErrUnknownOutcome, err)
	}
	return nil
}

// withdrawManifest removes m from a root that it was not meant for.
func (l Ledger) withdrawManifest(ctx context.Context, m *format.Manifest) error {
	slot, err := l.Slots.Read(ctx, m.Number)
	if slot.Record() == nil || slot.Record().UUID != m.UUID {
		return err
	}
	return l.Tree.FS.Remove(ctx, format.ManifestPath(m.Number))
}

// ReadLastCommit returns the newest checkpoint or rollback if it is owner's, made durable,
// or else nil. That is how a writer learns the outcome of a commit that was unknown.
func (l Ledger) ReadLastCommit(ctx context.Context, owner Owner) (*format.Manifest, error) {
	slot, err := l.Slots.ReadHead(ctx, nil)
	if slot.Record() == nil || slot.Record().Writer != owner.Writer {
		return nil, err
	}
	if err := l.Tree.SyncParent(ctx, format.CheckpointDir(slot.Number)); err != nil {
		return nil, err
	}
	return slot.Record(), nil
}

// Abandon frees the files of a checkpoint that will never be published.
func (l Ledger) Abandon(ctx context.Context, m *format.Manifest) error {
	if l.Tree.HasRename() {
		return l.Tree.FS.Remove(ctx, l.DataDir(m))
	}
	return l.removeData(ctx, m.Number)
}

// removeData empties an object store's folder n of everything but its manifest.
func (l Ledger) removeData(ctx context.Context, n int64) error {
	dir := format.CheckpointDir(n)
	entries, err := l.Tree.FS.List(ctx, dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if entry.Name == format.ManifestFile {
			continue
		}
		if err := l.Tree.Remove(ctx, path.Join(dir, entry.Name)); err != nil {
			return err
		}
	}
	return nil
}

// sealUnlessCommitted publishes a tombstone for n, and returns what n then is for good.
func (l Ledger) sealUnlessCommitted(ctx context.Context, n int64) (Slot, error) {
	var failure error
	for range attempts {
		slot, err := l.Slots.Read(ctx, n)
		if err != nil || slot.isFinal() {
			return slot, err
		}
		failure = l.Tree.PublishSmall(ctx, atomicfs.Publication{
			Stage: format.NewStageDir(n), Dir: format.CheckpointDir(n), File: format.ManifestFile, Data: []byte(format.Tombstone),
			Check: l.Tree.CheckSameRoot,
		})
		if failure == nil {
			return Slot{Number: n, sealed: true}, nil
		}
		if fs.IsTransient(failure) || errors.Is(failure, atomicfs.ErrEmptied) {
			break
		}
	}
	return Slot{}, fmt.Errorf("seal checkpoint %d: %w", n, failure)
}
