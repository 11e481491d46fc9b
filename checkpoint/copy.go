package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"

	"github.com/ckpt/ckpt/fs"
)

// A Copied is one checkpoint that [Store.CopyTo] dealt with.
type Copied struct {
	From, To Info
	// Existed means that the destination had it already.
	Existed bool
}

// CopyTo copies the numbered checkpoints and their ancestors to another store. With
// no numbers it copies all that are newer than the newest that both stores hold.
//
// Every byte is verified on the way, and each checkpoint appears whole or not at
// all. It keeps its UUID and pin, and its number unless the destination has gone
// past that. A copy that was cut short goes on from the files it had finished. Like
// Open, copying fences the destination's writer.
//
// Damaged checkpoints are passed over, and reported as ErrCorrupt at the end.
func (s Store) CopyTo(ctx context.Context, destination fs.FS, numbers ...int64) ([]Copied, error) {
	to := Store{FS: destination, Logger: s.Logger}
	present, err := to.List(ctx)
	if err != nil {
		return nil, err
	}
	there, placed := map[string]Info{}, map[string]int64{}
	for _, info := range present {
		if info.UUID != "" {
			there[info.UUID], placed[info.UUID] = info, info.Number
		}
	}
	wanted, err := s.selectForCopy(ctx, numbers, placed)
	if err != nil {
		return nil, err
	}
	var copied []Copied
	var damage []error
	for _, info := range wanted {
		if existing, ok := there[info.UUID]; ok {
			if err := cmp.Or(existing.Problem, to.checkFiles(ctx, existing.Number)); errors.Is(err, ErrCorrupt) {
				damage = append(damage, fmt.Errorf("the copy in %s is bad; remove its folder and copy again: %w", destination, err))
			} else if err != nil && !errors.Is(err, ErrNoCheckpoint) {
				return copied, err
			} else if err == nil {
				copied = append(copied, Copied{info, existing, true})
			}
			continue
		}
		made, err := s.copyOne(ctx, to, info, placed)
		if errors.Is(err, ErrCorrupt) {
			// It is not damage if a prune took it meanwhile.
			if _, _, err := s.find(ctx, info.Number); errors.Is(err, ErrNoCheckpoint) {
				continue
			}
			damage = append(damage, fmt.Errorf("copy checkpoint %d: %w", info.Number, err))
		} else if err == nil {
			copied, placed[info.UUID] = append(copied, Copied{info, made, false}), made.Number
		} else if !errors.Is(err, ErrNoCheckpoint) {
			return copied, fmt.Errorf("copy checkpoint %d: %w", info.Number, err)
		}
	}
	return copied, errors.Join(damage...)
}

// selectForCopy returns the checkpoints to copy or to report as present, oldest first.
func (s Store) selectForCopy(ctx context.Context, numbers []int64, placed map[string]int64) ([]Info, error) {
	infos, err := s.List(ctx)
	if err != nil {
		return nil, err
	} else if len(infos) == 0 {
		return nil, s.errNone()
	}
	wanted := map[int64]bool{}
	for _, n := range numbers {
		if n, _, err = s.find(ctx, n); err != nil {
			return nil, err
		}
		wanted[n] = true
	}
	// Older ones that the destination lacks were pruned there. Copied again, they
	// would pass for its newest.
	passedShared := false
	for _, info := range slices.Backward(infos) {
		shared := placed[info.UUID] != 0
		passedShared = passedShared || shared
		if len(numbers) == 0 && (shared || !passedShared) {
			wanted[info.Number] = true
		}
		if passedShared && !shared && slices.Contains(numbers, info.Number) {
			return nil, fmt.Errorf("the destination has a later checkpoint than %d, and would be rolled back; copy it to another root", info.Number)
		}
		if wanted[info.Number] && !shared {
			for _, n := range info.Ancestors {
				wanted[n] = true
			}
		}
	}
	return slices.DeleteFunc(infos, func(info Info) bool { return !wanted[info.Number] }), nil
}

func (s Store) copyOne(ctx context.Context, to Store, info Info, placed map[string]int64) (Info, error) {
	_, found, err := s.find(ctx, info.Number)
	if err != nil || found.unreadable != nil {
		return Info{}, errors.Join(err, found.unreadable)
	}
	m, err := renumber(found.manifest, 0, placed)
	if err != nil {
		return Info{}, err
	}
	if m.Number, err = to.claimForCopy(ctx, found.manifest); err != nil {
		return Info{}, err
	}
	r := s.newReader()
	r.progress.expect(info.StoredBytes)
	err = copyObjects(ctx, r, checkpointDir(info.Number), m, func(ctx context.Context, name string, file *StoredFile) error {
		return to.createWhole(ctx, m.Number, path.Join(to.dataDir(m), name), file)
	})
	if err != nil {
		return Info{}, err
	}
	// An ancestor that was not the newest here may have been pruned meanwhile.
	for _, a := range m.Ancestors {
		if _, _, err := to.find(ctx, a.Number); err != nil {
			return Info{}, fmt.Errorf("its base is gone from the destination; copy again: %v", err) //nolint:errorlint // the source does have the checkpoint
		}
	}
	if err := to.commit(ctx, m); err != nil {
		return Info{}, err
	}
	made := to.describe(m.Number, slot{manifest: m})
	if made.Pinned = info.Pinned; info.Pinned {
		err = to.Pin(ctx, m.Number)
	}
	return made, err
}

// claimForCopy claims under the checkpoint's own UUID, so that a later try finds the
// claim again along with the files written under it.
func (s Store) claimForCopy(ctx context.Context, m *manifest) (int64, error) {
	v, err := s.survey(ctx)
	if err != nil {
		return 0, err
	}
	n := max(m.Number, v.highest()+1)
	if owner, err := s.highestOwner(ctx); ignoreMissing(err) != nil {
		return 0, err
	} else if owner.Writer == m.UUID && owner.Opened == v.highest() {
		n = owner.Opened
	}
	if err := s.claim(ctx, n, claimRecord{Writer: m.UUID, Opened: n}); err != nil {
		return 0, err
	}
	return n, s.takeOver(ctx, n)
}

// createWhole copies file to name unless it is there. A name never holds part of a
// file, so two copies of one checkpoint can share a stage.
func (s Store) createWhole(ctx context.Context, n int64, name string, file *StoredFile) error {
	if exists, err := fs.Exists(ctx, s.FS, name); exists || err != nil {
		return err
	}
	dirFS, ok := s.FS.(fs.DirFS)
	if !ok {
		if err := s.FS.Create(ctx, name, file.Size(), file.writer(ctx)); !errors.Is(err, fs.ErrExist) {
			return err
		}
		return nil
	}
	scratch := scratchDir(n)
	if err := s.createPrivate(ctx, scratch, file.Size(), file.writer(ctx)); err != nil {
		return err
	}
	err := dirFS.Rename(ctx, scratch, name)
	if errors.Is(err, fs.ErrNotExist) { // perhaps a retry of a rename that had worked
		_, err = s.FS.Stat(ctx, name)
	}
	return err
}

// copyObjects hands put each stored object of m, which lies under dir in r's store.
// Packed files stay packed.
func copyObjects(ctx context.Context, r *reader, dir string, m *manifest, put func(ctx context.Context, name string, file *StoredFile) error) error {
	c := &Checkpoint{manifest: m, dir: dir, reader: r}
	files := m.files()
	return inParallel(ctx, parallelWrites, len(files), func(ctx context.Context, i int) error {
		object := *files[i]
		object.Packed = nil
		return put(ctx, object.Path, &StoredFile{checkpoint: c, record: &object})
	})
}

func (f *StoredFile) writer(ctx context.Context) func(io.Writer) error {
	return func(w io.Writer) error { return f.copyTo(ctx, w) }
}

// renumber returns m as checkpoint n of a store where its ancestors are placed.
func renumber(m *manifest, n int64, placed map[string]int64) (*manifest, error) {
	moved := *m
	moved.Number, moved.Ancestors = n, slices.Clone(m.Ancestors)
	for i, a := range m.Ancestors {
		if moved.Ancestors[i].Number = placed[a.UUID]; placed[a.UUID] == 0 {
			return &moved, corruptf("%s, which it builds on, is missing or damaged", checkpointDir(a.Number))
		}
	}
	return &moved, nil
}
