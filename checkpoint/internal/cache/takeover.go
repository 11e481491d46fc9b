package cache

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path"
	"path/filepath"
	"slices"
	"strings"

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

// hashPlace names a root by its path or URL.
func hashPlace(root fs.FS) string {
	name := root.String()
	if abs, err := filepath.Abs(name); err == nil && !strings.Contains(name, ":") {
		name = abs // jobs in two folders may call their roots the same
	}
	return fmt.Sprintf("%x", format.ChecksumOf([]byte(name)))
}

// Open makes owner, who has just opened root, the writer of this rank's cache, and
// returns what earlier writers left there.
//
// It announces itself before it lists, and Add does the reverse. So every save that
// an earlier writer acknowledges is in the listing.
func Open(ctx context.Context, options Options, root ledger.Ledger, owner ledger.Owner) (*Cache, Leftovers, error) {
	place := hashPlace(root.Tree.FS)
	rootDir := place + "." + root.Tree.Identity
	c := &Cache{options: options, rootDir: rootDir, disk: options.rankDisk(rootDir), root: root.Tree.Identity, owner: owner}
	if err := c.setAsideIfAhead(ctx, root); err != nil {
		return nil, Leftovers{}, err
	}
	if err := fs.Touch(ctx, c.disk, writerFile(owner)); err != nil {
		return nil, Leftovers{}, fmt.Errorf("the cache folder is unusable: %w", err)
	}
	if err := c.checkNoSuccessor(ctx); err != nil {
		return nil, Leftovers{}, err
	}
	if err := c.adoptUnidentified(ctx, place); err != nil {
		return nil, Leftovers{}, fmt.Errorf("take over the cache of an earlier release: %w", err)
	}
	dirs, _, _ := fs.ListNames(ctx, options.Disk(options.Dir), ".")
	for _, dir := range dirs {
		if strings.HasPrefix(dir, place+".") && dir != rootDir {
			c.tidyOtherRoot(ctx, options.rankDisk(dir))
		}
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

// tidyOtherRoot frees the copies that belong to another root of the same name. That
// root may have been emptied, or be alive at another endpoint, so the saves that it
// lacks have to stay.
func (c *Cache) tidyOtherRoot(ctx context.Context, other fs.FS) {
	l, _ := list(ctx, other)
	left := len(l.stages)
	superseded := map[int64]bool{} // by writer
	for _, name := range slices.Backward(l.entries) {
		uploaded, _ := fs.Exists(ctx, other, path.Join(name.dir, uploadedFile))
		superseded[name.opened] = superseded[name.opened] || uploaded
		if superseded[name.opened] {
			_ = discard(ctx, other, name.dir) // or the next Open does
		} else {
			left++
		}
	}
	if left > 0 {
		c.options.Logger.Warn("the cache holds saves that were never uploaded to another root of this name; delete the folder if that root was emptied",
			"folder", other.String())
	}
}

// Leftovers are what earlier writers left in one rank's cache.
type Leftovers struct {
	// Entries are the readable ones, oldest first.
	Entries []Entry
	// writers are those of whom nothing is known to be missing here.
	writers []ledger.Owner
}

func (c *Cache) readLeftovers(ctx context.Context) (Leftovers, error) {
	l, err := list(ctx, c.disk)
	if err != nil {
		return Leftovers{}, err
	}
	left := Leftovers{writers: l.writers}
	for _, name := range l.entries {
		e, err := c.readEntry(ctx, name.dir)
		switch {
		case err == nil:
			left.Entries = append(left.Entries, e)
		case !errors.Is(err, format.ErrCorrupt):
			return Leftovers{}, err
		case c.stillHolds(ctx, name): // or else its writer has just evicted it
			c.options.Logger.Warn("ignoring a damaged cache entry", "error", err)
			left.writers = slices.DeleteFunc(left.writers, func(w ledger.Owner) bool { return w.Opened == name.opened })
		}
	}
	return left, nil
}

func (c *Cache) stillHolds(ctx context.Context, name entryName) bool {
	exists, err := fs.Exists(ctx, c.disk, name.dir)
	return exists || err != nil
}
