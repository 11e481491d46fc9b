package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"

	"golang.org/x/sync/semaphore"

	"github.com/ckpt/ckpt/fs"
)

// A Checkpoint is a committed checkpoint, open for reading. It holds no lock: if it
// is pruned meanwhile, reads fail with ErrCorrupt.
type Checkpoint struct {
	Info Info

	manifest *manifest
	dir      string
	sources  map[string]*Source
	*reader
}

// A reader is what a checkpoint shares with its ancestors while it is read.
type reader struct {
	store    Store
	readers  *semaphore.Weighted
	progress *meter
	cache    fs.FS
	cached   map[string]string // from UUID to a folder in cache
	opened   map[string]*Checkpoint
}

func (s Store) newReader() *reader {
	return &reader{store: s, readers: semaphore.NewWeighted(parallelReads), progress: s.newMeter(), opened: map[string]*Checkpoint{}}
}

// Inspect opens a checkpoint by number, or the Newest, reading only manifests.
func (s Store) Inspect(ctx context.Context, number int64) (*Checkpoint, error) {
	number, found, err := s.find(ctx, number)
	if err != nil {
		return nil, err
	}
	c, err := s.newReader().open(ctx, number, found)
	if err != nil {
		return nil, err
	}
	marks, err := s.readMarks(ctx)
	marks.apply(&c.Info)
	return c, err
}

func (r *reader) open(ctx context.Context, n int64, found slot) (*Checkpoint, error) {
	m := found.manifest
	if m == nil {
		return nil, found.unreadable
	}
	c := &Checkpoint{Info: r.store.describe(n, found), manifest: m, dir: checkpointDir(n), sources: map[string]*Source{}, reader: r}
	for _, record := range m.Shares {
		share := &Share{Rank: record.Rank, Kind: record.Kind, Meta: record.Meta}
		for i := range record.Files {
			share.Files = append(share.Files, &StoredFile{checkpoint: c, record: &record.Files[i]})
		}
		if record.Base != "" {
			base, err := r.openAncestor(ctx, m, record.Base)
			if err != nil {
				return nil, err
			}
			if share.Base = base.sources[record.Part].shareOf(record.Rank); share.Base == nil {
				return nil, corruptf("%s lacks the base of part %q", checkpointDir(base.Info.Number), record.Part)
			}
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

func (r *reader) openAncestor(ctx context.Context, child *manifest, id string) (*Checkpoint, error) {
	if c := r.opened[id]; c != nil {
		return c, nil
	}
	n := child.numberOf(id)
	found, err := r.store.look(ctx, n)
	if err != nil {
		return nil, err
	}
	if found.unreadable == nil && (found.manifest == nil || found.manifest.UUID != id) {
		return nil, corruptf("%s, the base of %s, is missing", checkpointDir(n), checkpointDir(child.Number))
	}
	r.opened[id], err = r.open(ctx, n, found)
	return r.opened[id], err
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
func (c *Checkpoint) allFiles() []*StoredFile {
	var files []*StoredFile
	for _, part := range c.Parts() {
		for _, share := range c.sources[part].Shares {
			for ; share != nil; share = share.Base {
				files = append(files, share.Files...)
			}
		}
	}
	return files
}

// Verify reads every byte that a checkpoint needs, and returns one error for each
// damaged file. err is for whatever kept it from finding out.
func (s Store) Verify(ctx context.Context, number int64) (damage []error, err error) {
	number, found, err := s.find(ctx, number)
	if err != nil {
		return nil, err
	}
	c, err := s.newReader().open(ctx, number, found)
	if err == nil {
		damage, err = c.verify(ctx, c.allFiles())
	} else if errors.Is(err, ErrCorrupt) {
		damage, err = []error{err}, nil
	}
	if len(damage) > 0 {
		if _, _, err := s.find(ctx, number); err != nil {
			return nil, err // pruned meanwhile
		}
	}
	return damage, err
}

func (c *Checkpoint) verify(ctx context.Context, files []*StoredFile) ([]error, error) {
	for _, file := range files {
		c.progress.expect(file.Size())
	}
	damage := make([]error, len(files))
	err := inParallel(ctx, parallelWrites, len(files), func(ctx context.Context, i int) error {
		err := files[i].copyTo(ctx, io.Discard)
		if errors.Is(err, ErrCorrupt) {
			damage[i], err = err, nil
		}
		return err
	})
	return slices.DeleteFunc(damage, func(err error) bool { return err == nil }), err
}

// checkPresent returns ErrCorrupt if an object that m needs is missing or has the
// wrong size. It reads no data.
func (s Store) checkPresent(ctx context.Context, m *manifest) error {
	c, err := s.newReader().open(ctx, m.Number, slot{manifest: m})
	if err != nil {
		return err
	}
	sizes := map[string]int64{}
	var names []string
	need := func(n int64, object string, size int64) {
		name := path.Join(checkpointDir(n), object)
		if _, seen := sizes[name]; !seen {
			names, sizes[name] = append(names, name), size
		}
	}
	for _, file := range c.allFiles() {
		owner := file.checkpoint.manifest
		need(owner.Number, file.record.Path, file.record.Size)
		if file.record.Packed != nil {
			for _, source := range file.record.Packed.Sources {
				need(owner.numberOf(source.UUID), source.Path, -1)
			}
		}
	}
	err = inParallel(ctx, parallelReads, len(names), func(ctx context.Context, i int) error {
		return s.checkSize(ctx, names[i], sizes[names[i]])
	})
	if err != nil {
		return fmt.Errorf("check checkpoint %d: %w", m.Number, err)
	}
	return nil
}

// checkFiles is checkPresent by number.
func (s Store) checkFiles(ctx context.Context, n int64) error {
	_, found, err := s.find(ctx, n)
	if err != nil || found.unreadable != nil {
		return errors.Join(err, found.unreadable)
	}
	if err = s.checkPresent(ctx, found.manifest); errors.Is(err, ErrCorrupt) {
		if _, _, gone := s.find(ctx, n); gone != nil {
			return gone // a prune took it
		}
	}
	return err
}
