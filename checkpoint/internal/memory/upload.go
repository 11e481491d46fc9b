package memory

import (
	"context"
	"io"
	"path"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// upload commits the newest inherited save as a checkpoint. It is for hosts without links: a rank may
// need the others' files, so it cannot load from its own host alone.
func (m *Memory) upload(ctx context.Context) (whyNot, _ error) {
	return m.tryNewest(ctx, m.writer.BeginCall, 0, true, func(c candidate) error {
		w := m.writer
		save := w.BeginSave(c.Manifest.Status)
		w.Advance()
		manifest := *c.Manifest
		manifest.Number, manifest.UUID, manifest.Writer = save.Receipt.Number, save.Receipt.UUID, save.Receipt.Writer
		if err := w.AgreeAndClaim(ctx, save.Op, commit.Intent{Number: manifest.Number, Step: manifest.Status.Step}, nil); err != nil {
			return err
		}
		copyErr := m.uploadOwnPart(ctx, c, manifest)
		_, err := collective.Decide(ctx, save.Op, struct{}{}, copyErr, func([]struct{}) (struct{}, error) {
			return struct{}{}, w.Ledger.Commit(ctx, w.Owner, &manifest)
		})
		if err != nil {
			return w.Abandon(ctx, &manifest, w.ExplainFailedCommit(ctx, err, copyErr))
		}
		w.NoteCommit(manifest.Number)
		m.head = manifest.Number
		return nil
	})
}

// uploadOwnPart writes the shares that fall to this rank, among those that its host holds.
func (m *Memory) uploadOwnPart(ctx context.Context, c candidate, manifest format.Manifest) error {
	root := m.writer.Ledger
	manifest.Shares = slices.DeleteFunc(slices.Clone(manifest.Shares), func(share format.Share) bool {
		return m.hosts.pick(c.Locations[share.Rank][0].Host, share.Rank) != m.writer.Group.Rank
	})
	put := func(ctx context.Context, name string, size int64, write func(io.Writer) error) error {
		return root.Tree.CreatePrivate(ctx, path.Join(root.DataDir(&manifest), name), size, write)
	}
	return chunk.NewReader(nil, nil).CopyObjects(ctx, &manifest, chunk.Folder{FS: m.openShares(c), Dir: "."}, put)
}
