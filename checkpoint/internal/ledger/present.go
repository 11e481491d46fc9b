package ledger

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/parallel"
)

// Objects checks that the stored files which manifests list are there.
type Objects struct{ slots Slots }

// CheckPresent returns ErrCorrupt if an object that m needs is missing or has the
// wrong size. It reads no data.
func (o Objects) CheckPresent(ctx context.Context, m *format.Manifest) error {
	needed := o.newNeeded()
	if err := needed.addShares(ctx, m); err != nil {
		return err
	}
	return needed.check(ctx, m.Number)
}

// CheckNumberPresent is CheckPresent for a committed checkpoint. If a prune takes
// that meanwhile, the error is ErrNoCheckpoint.
func (o Objects) CheckNumberPresent(ctx context.Context, n int64) error {
	slot, err := o.slots.ReadCheckpoint(ctx, n)
	if err != nil || slot.Unreadable != nil {
		return errors.Join(err, slot.Unreadable)
	}
	err = o.CheckPresent(ctx, slot.Manifest)
	if errors.Is(err, format.ErrCorrupt) {
		if _, gone := o.slots.ReadCheckpoint(ctx, n); gone != nil {
			return gone
		}
	}
	return err
}

// CheckAncestors returns ErrCorrupt unless the ancestors of m, which is about to be
// committed, are committed themselves and hold all that m takes from them.
func (o Objects) CheckAncestors(ctx context.Context, m *format.Manifest) error {
	needed := o.newNeeded()
	if err := needed.addWithAncestors(ctx, m); err != nil {
		return err
	}
	for _, file := range m.Objects() {
		delete(needed.sizes, objectName(m.Number, file.Path))
	}
	return needed.check(ctx, m.Number)
}

// CheckBase returns ErrCorrupt unless a new save could build on all of checkpoint n.
func (o Objects) CheckBase(ctx context.Context, n int64) error {
	slot, err := o.slots.Read(ctx, n)
	if err != nil {
		return err
	}
	marks, err := readMarks(ctx, o.slots.tree.FS)
	if err != nil {
		return err
	}
	if slot.Manifest == nil {
		return format.Corruptf("%s is missing or unreadable", format.ManifestPath(n))
	}
	for _, a := range append([]format.Ancestor{{Number: n}}, slot.Manifest.Ancestors...) {
		if marks.IsDamaged(a.Number) {
			return format.Corruptf("%s failed an earlier check", format.CheckpointDir(a.Number))
		}
	}
	needed := o.newNeeded()
	if err := needed.addWithAncestors(ctx, slot.Manifest); err != nil {
		return err
	}
	return needed.check(ctx, n)
}

// CheckOwn returns ErrCorrupt if an object in the own folder of one of the
// committed receipts is missing or has the wrong size, or if one is marked damaged. It reads no manifest.
func (o Objects) CheckOwn(ctx context.Context, receipts []*format.Manifest) error {
	if len(receipts) == 0 {
		return nil
	}
	marks, err := readMarks(ctx, o.slots.tree.FS)
	if err != nil {
		return err
	}
	needed := o.newNeeded()
	for _, receipt := range receipts {
		if marks.IsDamaged(receipt.Number) {
			return format.Corruptf("%s failed an earlier check", format.CheckpointDir(receipt.Number))
		}
		if err := o.slots.Reveal(ctx, []int64{receipt.Number}); err != nil {
			return err
		}
		needed.sizes[format.ManifestPath(receipt.Number)] = format.AnySize
		for _, file := range receipt.Objects() {
			needed.sizes[objectName(receipt.Number, file.Path)] = file.Size
		}
	}
	return needed.check(ctx, receipts[0].Number)
}

// neededObjects collects the objects that a checkpoint reads from.
type neededObjects struct {
	slots     Slots
	sizes     map[string]int64
	ancestors map[string]*format.Manifest // by UUID
	bases     map[shareKey]format.Share
}

func (o Objects) newNeeded() neededObjects {
	return neededObjects{o.slots, map[string]int64{}, map[string]*format.Manifest{}, map[shareKey]format.Share{}}
}

func objectName(n int64, object string) string { return path.Join(format.CheckpointDir(n), object) }

func (needed neededObjects) check(ctx context.Context, n int64) error {
	names, err := needed.ruleOutListed(ctx)
	if err == nil {
		err = parallel.Each(ctx, parallel.Requests(len(names)), len(names), func(ctx context.Context, i int) error {
			entry, err := needed.slots.tree.FS.Stat(ctx, names[i])
			return format.CheckStat(names[i], needed.sizes[names[i]], entry, err)
		})
	}
	if err != nil {
		return fmt.Errorf("check checkpoint %d: %w", n, err)
	}
	return nil
}

// minListed is how many objects of one folder make it worth a listing.
const minListed = 3

// ruleOutListed returns the names still to be checked, in order. An object store's listing
// vouches for many in one request. It never condemns one: that is left to Stat.
func (needed neededObjects) ruleOutListed(ctx context.Context) ([]string, error) {
	counts := map[string]int{}
	for name := range needed.sizes {
		counts[path.Dir(name)]++
	}
	maps.DeleteFunc(counts, func(_ string, count int) bool { return count < minListed || needed.slots.tree.HasRename() })
	dirs := slices.Sorted(maps.Keys(counts))
	listings := make([][]fs.Entry, len(dirs))
	err := parallel.Each(ctx, parallel.Requests(len(dirs)), len(dirs), func(ctx context.Context, i int) (err error) {
		listings[i], err = needed.slots.tree.FS.List(ctx, dirs[i])
		return err
	})
	left := maps.Clone(needed.sizes)
	for i, dir := range dirs {
		for _, entry := range listings[i] {
			name := path.Join(dir, entry.Name)
			if format.CheckStat(name, left[name], entry, nil) == nil {
				delete(left, name)
			}
		}
	}
	return slices.Sorted(maps.Keys(left)), err
}

func (needed neededObjects) readAncestor(ctx context.Context, child *format.Manifest, id string) (m *format.Manifest, err error) {
	if needed.ancestors[id] == nil {
		needed.ancestors[id], err = needed.slots.ReadAncestor(ctx, child, id)
	}
	return needed.ancestors[id], err
}

// addWithAncestors also reads the manifests of the ancestors that m only takes
// chunks from, which give the sizes of those objects.
func (needed neededObjects) addWithAncestors(ctx context.Context, m *format.Manifest) error {
	if err := needed.addShares(ctx, m); err != nil {
		return err
	}
	for _, a := range m.Ancestors {
		ancestor, err := needed.readAncestor(ctx, m, a.UUID)
		if err != nil {
			return err
		}
		for _, file := range ancestor.Files() {
			if name := objectName(a.Number, file.Path); needed.sizes[name] == format.AnySize {
				needed.sizes[name] = file.Size
			}
		}
	}
	return nil
}

// addShares adds the objects of m's shares, and of the bases of those.
func (needed neededObjects) addShares(ctx context.Context, m *format.Manifest) error {
	if err := needed.readBases(ctx, m); err != nil {
		return err
	}
	for _, share := range m.Shares {
		owner := m
		for {
			for _, file := range share.Objects() {
				needed.addFile(owner, file)
			}
			if share.Base == "" {
				break
			}
			owner, share = needed.ancestors[share.Base], needed.bases[baseOf(share)]
		}
	}
	return nil
}

// A shareKey names a share of some checkpoint.
type shareKey struct {
	uuid, part string
	rank       int
}

func baseOf(delta format.Share) shareKey { return shareKey{delta.Base, delta.Part, delta.Rank} }

// readBases finds the base of every delta in m, and of every delta in those bases,
// needed or not. A load does the same, and fails if one is missing.
func (needed neededObjects) readBases(ctx context.Context, m *format.Manifest) error {
	for _, share := range m.Shares {
		if share.Base == "" {
			continue
		}
		if needed.ancestors[share.Base] == nil {
			base, err := needed.readAncestor(ctx, m, share.Base)
			if err != nil {
				return err
			}
			for _, theirs := range base.Shares {
				needed.bases[shareKey{base.UUID, theirs.Part, theirs.Rank}] = theirs
			}
			if err := needed.readBases(ctx, base); err != nil {
				return err
			}
		}
		if _, ok := needed.bases[baseOf(share)]; !ok {
			return format.Corruptf("%s lacks the base of part %q", format.CheckpointDir(m.NumberOf(share.Base)), share.Part)
		}
	}
	return nil
}

func (needed neededObjects) addFile(m *format.Manifest, file *format.File) {
	needed.sizes[objectName(m.Number, file.Path)] = file.Size
	for _, source := range file.Sources() {
		name := objectName(m.NumberOf(source.UUID), source.Path)
		if _, listed := needed.sizes[name]; !listed {
			needed.sizes[name] = format.AnySize
		}
	}
}
