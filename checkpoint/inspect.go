package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
)

// A Checkpoint is a committed checkpoint, open for reading. It holds no lock: if it
// is pruned meanwhile, reads fail with ErrCorrupt.
type Checkpoint struct {
	Info Info

	manifest *format.Manifest
	sources  map[string]*Source
	meter    *chunk.Meter
}

// Inspect opens a checkpoint by number, or the Newest, reading only manifests. Beside
// a writer that prunes, use [Store.Read] instead.
func (s Store) Inspect(ctx context.Context, number int64) (c *Checkpoint, err error) {
	err = s.Read(ctx, number, func(opened *Checkpoint) error {
		c = opened
		return nil
	})
	return c, err
}

// Describe tells of a checkpoint, or the Newest, as it was saved. It is cheaper than Inspect,
// and knows nothing of its bases, pin or annotations.
func (s Store) Describe(ctx context.Context, number int64) (Info, error) {
	slot, err := s.readNumberOrNewest(s.watchRetries(ctx), number)
	if err != nil {
		return Info{}, err
	}
	return s.describeSlot(slot), slot.Unreadable
}

// Read opens a checkpoint as Inspect does, and passes it to read. If that fails with
// ErrCorrupt because the checkpoint was pruned meanwhile, Read starts again with the
// one that is now the Newest, or returns ErrNoCheckpoint for a number.
func (s Store) Read(ctx context.Context, number int64, read func(*Checkpoint) error) error {
	ctx = s.watchRetries(ctx)
	for {
		slot, err := s.readNumberOrNewest(ctx, number)
		if err != nil {
			return err
		}
		readErr := s.readSlot(ctx, slot, read)
		if !errors.Is(readErr, ErrCorrupt) {
			return readErr
		}
		again, err := s.ledger().Slots.Read(ctx, slot.Number)
		if err != nil {
			return err
		}
		if again.IsSameCheckpoint(slot) {
			return readErr
		}
	}
}

func (s Store) readSlot(ctx context.Context, slot ledger.Slot, read func(*Checkpoint) error) error {
	c, err := s.openSlot(ctx, slot, nil)
	if err != nil {
		return err
	}
	marks, err := s.ledger().Marks.Read(ctx)
	if err != nil {
		return err
	}
	infos := []Info{c.Info}
	infos[0].applyMarks(marks)
	if _, err := s.applyAnnotations(ctx, s.ledger(), infos); err != nil {
		return err
	}
	c.Info = infos[0]
	return read(c)
}

// openSlot opens a checkpoint whose reads try what the tiers hold before the store.
func (s Store) openSlot(ctx context.Context, slot ledger.Slot, held tier.Offers) (*Checkpoint, error) {
	if slot.Manifest == nil {
		return nil, slot.Unreadable
	}
	if err := s.ledger().Slots.Reveal(ctx, slot.Manifest.AncestorNumbers()); err != nil {
		return nil, err
	}
	return s.openManifest(ctx, slot.Manifest, held, nil)
}

// A chainOpener opens a checkpoint and, once each, the bases of its deltas.
type chainOpener struct {
	store  Store
	meter  *chunk.Meter
	reader *chunk.Reader
	copies map[string]chunk.Folder
	// unstored holds the manifests of saves that are only among the copies.
	unstored map[string]*format.Manifest
	bases    map[string]*Checkpoint
}

// openManifest reads the saves in unstored only from the tiers.
func (s Store) openManifest(ctx context.Context, m *format.Manifest, held tier.Offers, unstored []*format.Manifest) (*Checkpoint, error) {
	meter := s.newMeter()
	o := &chainOpener{
		store: s, meter: meter, reader: chunk.NewReader(meter, held.Shortcut(m.WorldSize)), copies: held.Copies(),
		unstored: map[string]*format.Manifest{}, bases: map[string]*Checkpoint{},
	}
	for _, save := range unstored {
		o.unstored[save.UUID] = save
	}
	return o.open(ctx, m)
}

func (o *chainOpener) readAncestor(ctx context.Context, child *format.Manifest, id string) (*format.Manifest, error) {
	if m := o.unstored[id]; m != nil {
		return m, nil
	}
	return o.store.ledger().Slots.ReadAncestor(ctx, child, id)
}

func (o *chainOpener) open(ctx context.Context, m *format.Manifest) (*Checkpoint, error) {
	c := &Checkpoint{Info: o.store.describe(m.Summarize()), manifest: m, sources: map[string]*Source{}, meter: o.meter}
	home := &chunk.Home{UUID: m.UUID, Copies: o.copies, Locate: func(id string) chunk.Folder {
		if folder, ok := o.copies[id]; ok && o.unstored[id] != nil {
			return folder
		}
		return chunk.Folder{FS: o.store.FS, Dir: format.CheckpointDir(m.NumberOf(id))}
	}}
	for i, record := range m.Shares {
		base, err := o.openBase(ctx, m, record)
		if err != nil {
			return nil, err
		}
		share := &Share{Rank: record.Rank, Kind: record.Kind, Meta: record.Meta, Base: base, stored: o.reader.Share(home, m, &m.Shares[i])}
		for _, file := range share.stored.Files {
			share.Files = append(share.Files, &StoredFile{file})
		}
		if c.sources[record.Part] == nil {
			c.sources[record.Part] = &Source{WorldSize: 1}
		}
		c.sources[record.Part].Shares = append(c.sources[record.Part].Shares, share)
	}
	for _, source := range c.sources {
		slices.SortFunc(source.Shares, func(a, b *Share) int { return cmp.Compare(a.Rank, b.Rank) })
	}
	return c, nil
}

// openBase returns the share that one of child's shares builds on, or nil if that is full.
func (o *chainOpener) openBase(ctx context.Context, child *format.Manifest, record format.Share) (*Share, error) {
	if record.Base == "" {
		return nil, nil
	}
	if o.bases[record.Base] == nil {
		m, err := o.readAncestor(ctx, child, record.Base)
		if err != nil {
			return nil, err
		}
		o.bases[record.Base], err = o.open(ctx, m)
		if err != nil {
			return nil, err
		}
	}
	base := o.bases[record.Base]
	share := base.sources[record.Part].shareOf(record.Rank)
	if share == nil {
		return nil, format.Corruptf("%s lacks the base of part %q", format.CheckpointDir(base.Info.Number), record.Part)
	}
	return share, nil
}

func (s *Source) shareOf(rank int) *Share {
	if s != nil {
		if i, ok := slices.BinarySearchFunc(s.Shares, rank, func(s *Share, rank int) int { return cmp.Compare(s.Rank, rank) }); ok {
			return s.Shares[i]
		}
	}
	return nil
}

// Parts returns the names of the parts, in the order they were saved.
func (c *Checkpoint) Parts() []string {
	var names []string
	seen := map[string]bool{}
	for _, share := range c.manifest.Shares {
		if !seen[share.Part] {
			names, seen[share.Part] = append(names, share.Part), true
		}
	}
	return names
}

// Source returns a part as a lone process would restore it, or nil if there is none.
func (c *Checkpoint) Source(part string) *Source { return c.sources[part] }

// allFiles returns every file that a load may read, the bases' included.
func (c *Checkpoint) allFiles() []*chunk.File {
	var files []*chunk.File
	for _, part := range c.Parts() {
		for _, share := range c.sources[part].Shares {
			for ; share != nil; share = share.Base {
				files = append(files, share.stored.Objects()...)
			}
		}
	}
	return files
}

// Verify reads every byte that a checkpoint needs, and returns one error for each
// damaged file. err is for whatever kept it from finding out.
//
// It marks a damaged checkpoint, so that no keep rule counts it and no save builds on it, and
// unmarks one that has been repaired. On a read-only store it only warns that it could not.
func (s Store) Verify(ctx context.Context, number int64) (damage []error, err error) {
	ctx = s.watchRetries(ctx)
	root, err := s.ledger().Tree.Identify(ctx)
	if err != nil {
		return nil, err
	}
	checked, damage, err := s.readAllBytes(ctx, number)
	switch marks := ledger.New(root, nil); {
	case err != nil || checked.Number == 0: // without a manifest, damage needs no mark
	case len(damage) > 0:
		s.markDamaged(ctx, marks, checked.Number)
	case checked.Problem != nil:
		if err := marks.Marks.SetRepaired(ctx, checked.Number); err != nil {
			s.logger().Warn("could not unmark a repaired checkpoint", "number", checked.Number, "error", err)
		}
	}
	return damage, err
}

// readAllBytes is Verify, but writes nothing. It returns the checkpoint if that could be opened.
func (s Store) readAllBytes(ctx context.Context, number int64) (checked Info, damage []error, err error) {
	err = s.Read(ctx, number, func(c *Checkpoint) error {
		checked = c.Info
		damage, err := chunk.Verify(ctx, c.allFiles())
		if err != nil || len(damage) == 0 {
			return err
		}
		return damagedFiles(damage)
	})
	if files, ok := errors.AsType[damagedFiles](err); ok {
		return checked, files, nil
	}
	if errors.Is(err, ErrCorrupt) {
		return Info{}, []error{err}, nil
	}
	return checked, nil, err
}

// damagedFiles carries Verify's findings through Read.
type damagedFiles []error

func (d damagedFiles) Error() string   { return errors.Join(d...).Error() }
func (d damagedFiles) Unwrap() []error { return d }
