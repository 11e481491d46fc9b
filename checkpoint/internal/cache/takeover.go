package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path"
	"path/filepath"
	"slices"

	"golang.org/x/sync/semaphore"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/fs"
)

// Each writer leaves an empty file in the cache. It tells an earlier writer that it
// is fenced, and a later one that this is the cache that the writer used.
const writerFormat = "writer-%016d.%s"

func writerFile(owner ledger.Owner) string {
	return fmt.Sprintf(writerFormat, owner.Opened, owner.Writer)
}

// Options say where a rank's cache is.
type Options struct {
	// Dir holds a folder for each root, named PLACE.IDENTITY, with one for each rank in it.
	Dir        string
	Rank, Size int
	Logger     *slog.Logger
	// Disk opens Dir, or a folder below it.
	Disk func(dir string) fs.DirFS
}

// Check refuses a disk that cannot be a cache, without changing anything.
func Check(ctx context.Context, disk fs.FS) error {
	_, err := list(ctx, disk)
	return err
}

func (o Options) rankDir(rootDir string) string { return path.Join(rootDir, format.RankDir(o.Rank)) }

func (o Options) rankDisk(rootDir string) fs.DirFS {
	return o.Disk(filepath.Join(o.Dir, o.rankDir(rootDir)))
}

// Open makes owner, who has just opened root, the writer of this rank's cache, and
// returns what earlier writers left there.
//
// It announces itself before it lists, and Add does the reverse. So every save that
// an earlier writer acknowledges is in the listing.
func Open(ctx context.Context, options Options, root ledger.Ledger, owner ledger.Owner) (*Cache, Leftovers, error) {
	place, unresolved := hashPlaces(root.Tree.FS)
	rootDir := place + "." + root.Tree.Identity
	disk := &roomyDisk{DirFS: options.rankDisk(rootDir), options: options, freeing: semaphore.NewWeighted(1)}
	c := &Cache{options: options, rootDir: rootDir, disk: disk, root: root.Tree.Identity, owner: owner}
	if err := c.setAsideIfAhead(ctx, root); err != nil {
		return nil, Leftovers{}, err
	}
	if err := fs.Touch(ctx, c.disk, writerFile(owner)); err != nil {
		return nil, Leftovers{}, fmt.Errorf("the cache folder is unusable: %w", err)
	}
	if err := c.checkNoSuccessor(ctx); err != nil {
		return nil, Leftovers{}, err
	}
	if err := c.adoptUnidentified(ctx, unresolved); err != nil {
		return nil, Leftovers{}, fmt.Errorf("take over the cache of an earlier release: %w", err)
	}
	if err := c.visitOtherFolders(ctx, place, unresolved); err != nil {
		return nil, Leftovers{}, fmt.Errorf("the cache folder is unusable: %w", err)
	}
	leftovers, err := c.readLeftovers(ctx)
	c.removeUnfinished(ctx)
	return c, leftovers, err
}

// setAsideIfAhead moves away a cache that has seen higher claims than the root holds,
// which is so once the root has been restored from a backup. It then counts as another root's.
func (c *Cache) setAsideIfAhead(ctx context.Context, root ledger.Ledger) error {
	l, err := list(ctx, c.disk)
	if !slices.ContainsFunc(l.writers, func(w ledger.Owner) bool { return w.Opened >= c.owner.Opened }) {
		return err
	}
	current, err := root.CurrentOwner(ctx)
	if err != nil || current.Writer != c.owner.Writer {
		return cmp.Or(err, format.ErrFenced)
	}
	return c.move(ctx, c.options.rankDir(c.rootDir), c.options.rankDir(c.rootDir+"."+c.owner.Writer))
}

// move takes names that are relative to the folder of all roots.
func (c *Cache) move(ctx context.Context, from, to string) error {
	return c.options.Disk(c.options.Dir).Rename(ctx, from, to)
}

// checkNoSuccessor returns ErrFenced if a later writer has opened the cache.
func (c *Cache) checkNoSuccessor(ctx context.Context) error {
	l, err := list(ctx, c.disk)
	if slices.ContainsFunc(l.writers, func(w ledger.Owner) bool { return w.Opened > c.owner.Opened }) {
		return format.ErrFenced
	}
	return err
}

// adoptUnidentified moves in the entries of the first release, whose folder was
// named by the root's place alone.
func (c *Cache) adoptUnidentified(ctx context.Context, place string) error {
	old := c.options.rankDisk(place)
	l, err := list(ctx, old)
	if err != nil {
		return err
	}
	for _, name := range l.entries {
		// A higher claim than ours means that the root was emptied to start afresh.
		if name.opened >= c.owner.Opened {
			continue
		}
		if err := c.move(ctx, path.Join(c.options.rankDir(place), name.dir), path.Join(c.options.rankDir(c.rootDir), name.dir)); err != nil {
			return err
		}
	}
	if len(l.entries)+len(l.trash) == 0 {
		return nil
	}
	return old.Remove(ctx, ".")
}

// Leftovers are what earlier writers left in one rank's cache.
type Leftovers struct {
	// Entries are the readable ones, oldest first.
	Entries []Entry
	// writers are those of whom nothing is known to be missing here.
	writers []ledger.Owner
}

// readLeftovers also reads the siblings.
func (c *Cache) readLeftovers(ctx context.Context) (Leftovers, error) {
	all, err := c.readFolder(ctx, c.disk)
	if err != nil {
		return Leftovers{}, err
	}
	for _, sibling := range c.siblings {
		left, err := c.readFolder(ctx, sibling)
		if err != nil && !errors.Is(err, os.ErrPermission) { // another user's folder must not keep a job from starting
			return Leftovers{}, err
		}
		if !left.isAheadOf(c.owner.Opened) {
			all.Entries, all.writers = append(all.Entries, left.Entries...), append(all.writers, left.writers...)
		}
	}
	slices.SortStableFunc(all.Entries, func(a, b Entry) int { return cmp.Compare(a.Opened, b.Opened) })
	return all, nil
}

func (c *Cache) readFolder(ctx context.Context, disk fs.DirFS) (Leftovers, error) {
	l, err := list(ctx, disk)
	if err != nil {
		return Leftovers{}, err
	}
	left := Leftovers{writers: l.writers}
	for _, name := range l.entries {
		e, err := readEntry(ctx, disk, name.dir)
		switch {
		case err == nil:
			left.Entries = append(left.Entries, e)
		case !errors.Is(err, format.ErrCorrupt):
			return Leftovers{}, err
		case stillHolds(ctx, disk, name): // or else its writer has just evicted it
			c.options.Logger.Warn("ignoring a damaged cache entry", "error", err)
			left.writers = slices.DeleteFunc(left.writers, func(w ledger.Owner) bool { return w.Opened == name.opened })
		}
	}
	return left, nil
}

func stillHolds(ctx context.Context, disk fs.FS, name entryName) bool {
	exists, err := fs.Exists(ctx, disk, name.dir)
	return exists || err != nil
}
