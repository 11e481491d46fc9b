package commit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// A save that builds on others is only as sound as the bytes that it takes from them, and keep rules
// delete the checkpoints that do without those bytes. So each rank reads them back before the commit.
// To read them all at every save would cost what the chain has saved, so most saves read a part.
const (
	// A save reads this much, or one of recheckParts if that is more.
	recheckBytes = 256 << 20
	// A chain of the default length thus reads every byte at least once more.
	recheckParts = 16
)

// A Recheck says how a Writer reads back what its saves build on. The zero Recheck reads nothing.
type Recheck struct {
	// WholeAt picks the save of each chain that reads everything, counting those that build on another
	// from 1. Its prune is the one that deletes the last checkpoint from before the chain.
	WholeAt int
	// Bytes replaces recheckBytes, in tests.
	Bytes int64
}

// RecheckBases returns ErrBaseDamaged if bytes that this rank's shares take from other checkpoints
// are missing or wrong, and marks the checkpoint that holds them. The save's files must be in its DataDir.
// In a hurry it reads no more than recheckBytes.
func (w *Writer) RecheckBases(ctx context.Context, save *Save, isInHurry bool) error {
	receipt := save.Receipt
	if w.Recheck.WholeAt == 0 || len(receipt.Ancestors) == 0 {
		return nil
	}
	if err := w.Ledger.Slots.Reveal(ctx, receipt.AncestorNumbers()); err != nil {
		return err
	}
	b := borrowings{writer: w, save: save, reader: chunk.NewReader(nil, nil), manifests: map[string]*format.Manifest{}, numbers: map[string]int64{}}
	err := b.list(ctx)
	var holder string
	if err == nil {
		holder, err = chunk.VerifySections(ctx, w.Recheck.pick(b.sections, save.Chain.countRechecks()+1, isInHurry))
	}
	if holder != "" {
		_ = w.Ledger.Marks.SetDamaged(ctx, b.numbers[holder]) // the chain ends on this rank either way
	}
	if errors.Is(err, format.ErrCorrupt) {
		return fmt.Errorf("%w: %w", format.ErrBaseDamaged, err)
	}
	if err == nil {
		save.Chain.addRecheck()
	}
	return err
}

// pick returns what the chain's turn-th save reads. The turns go round all the sections.
func (r Recheck) pick(sections []chunk.Section, turn int, isInHurry bool) []chunk.Section {
	var total int64
	for _, s := range sections {
		total += s.Length
	}
	parts := int(1 + (total-1)/cmp.Or(r.Bytes, recheckBytes))
	switch {
	case parts <= 1 || turn == r.WholeAt && !isInHurry:
		return sections
	case !isInHurry:
		parts = min(parts, recheckParts)
	}
	part := turn % parts
	return sections[part*len(sections)/parts : (part+1)*len(sections)/parts]
}

// borrowings lists what one rank's save takes from other checkpoints.
type borrowings struct {
	writer *Writer
	save   *Save
	reader *chunk.Reader
	// These are by UUID.
	manifests map[string]*format.Manifest
	numbers   map[string]int64
	sections  []chunk.Section
}

func (b *borrowings) list(ctx context.Context) error {
	for i := range b.save.Receipt.Shares {
		m, share := b.save.Receipt, &b.save.Receipt.Shares[i]
		for share != nil {
			err := b.addShare(ctx, m, share)
			if err == nil {
				m, share, err = b.findBase(ctx, m, share)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *borrowings) addShare(ctx context.Context, m *format.Manifest, share *format.Share) error {
	root, receipt := b.writer.Ledger, b.save.Receipt
	home := &chunk.Home{UUID: m.UUID, Locate: func(id string) chunk.Folder {
		if id == receipt.UUID {
			return chunk.Folder{FS: root.Tree.FS, Dir: root.DataDir(receipt)}
		}
		return chunk.Folder{FS: root.Tree.FS, Dir: format.CheckpointDir(m.NumberOf(id))}
	}}
	for _, file := range b.reader.Share(home, m, share).Objects() {
		sections, err := file.Sections(ctx, receipt.UUID)
		if err != nil {
			return err
		}
		for _, s := range sections {
			b.numbers[s.Holder] = m.NumberOf(s.Holder)
		}
		b.sections = append(b.sections, sections...)
	}
	return nil
}

// findBase returns the share that a delta builds on, or nil. It asks the store only about
// another writer's checkpoint, since a manifest holds the shares of all ranks.
func (b *borrowings) findBase(ctx context.Context, child *format.Manifest, delta *format.Share) (m *format.Manifest, _ *format.Share, err error) {
	if delta.Base == "" {
		return nil, nil, nil
	}
	m = b.manifests[delta.Base]
	if m == nil {
		m = b.save.Chain.receiptOf(child.NumberOf(delta.Base))
	}
	if m == nil {
		m, err = b.writer.Ledger.Slots.ReadAncestor(ctx, child, delta.Base)
		if err != nil {
			return nil, nil, err
		}
	}
	b.manifests[delta.Base] = m
	for i, share := range m.Shares {
		if share.Part == delta.Part && share.Rank == delta.Rank {
			return m, &m.Shares[i], nil
		}
	}
	return nil, nil, format.Corruptf("%s lacks the base of part %q", format.CheckpointDir(m.Number), delta.Part)
}

// Unwrite removes this rank's files of a save that is to be written anew, and forgets its bases.
func (w *Writer) Unwrite(ctx context.Context, receipt *format.Manifest) error {
	for _, file := range receipt.Objects() {
		if err := w.Ledger.Tree.Remove(ctx, path.Join(w.Ledger.DataDir(receipt), file.Path)); err != nil {
			return err
		}
	}
	receipt.Shares, receipt.Ancestors = nil, nil
	return nil
}
