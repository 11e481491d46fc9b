package cache

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/fs"
)

const (
	stagePrefix = "stage-"
	// Part names cannot start with a dot, so these collide with none.
	entryFile    = ".entry.json"
	uploadedFile = ".uploaded"
	claimedFile  = ".claimed"
	// A recovery notes each new number that it has claimed for an entry, after this prefix.
	renumberedPrefix = ".renumbered-"
	// recoveredFile stands for uploadedFile in a sibling, whose own root may still lack the save.
	recoveredFile = ".recovered"
)

// A Cache holds one rank's newest saves to one root, for one writer.
type Cache struct {
	options Options
	// rootDir is the root's folder in options.Dir, and disk is this rank's folder in that.
	rootDir string
	disk    fs.DirFS
	root    string // its identity
	owner   ledger.Owner
	// siblings are this rank's folders under the root's other places, until the first eviction.
	siblings []fs.DirFS
}

// An Entry is one cached save: a folder named OPENED.NUMBER.UUID, with the files
// laid out as in the store.
type Entry struct {
	// Root is the identity of the root. The first release left it out.
	Root string `json:"root,omitempty"`
	// Opened is the first number that its writer claimed.
	Opened int64 `json:"opened"`
	// Follows is the UUID of the newest checkpoint that its writer knew the store to hold.
	// FollowsNumber is its number, if that writer committed it.
	Follows       string           `json:"follows"`
	FollowsNumber int64            `json:"follows_number,omitempty"`
	Receipt       *format.Manifest `json:"manifest"`

	// disk is the rank's folder that holds it.
	disk     fs.DirFS
	uploaded bool
	// claimed proves that the save was made before its writer was fenced.
	claimed bool
	// renumbered are the numbers under which recoveries may have committed it.
	renumbered []int64
}

func (e Entry) dir() string {
	return fmt.Sprintf("%016d.%016d.%s", e.Opened, e.Receipt.Number, e.Receipt.UUID)
}

// An entryName is what the name of an entry's folder, or of its stage, says.
type entryName struct {
	dir            string
	opened, number int64
	uuid           string
}

// A listing is the contents of a cache folder, each kind oldest first.
type listing struct {
	entries, stages []entryName
	writers         []ledger.Owner
	trash           []string
}

func list(ctx context.Context, disk fs.FS) (l listing, err error) {
	dirs, files, err := fs.ListNames(ctx, disk, ".")
	if err != nil {
		return l, fmt.Errorf("the cache folder is unusable: %w", err)
	}
	for _, dir := range dirs {
		text, isStage := strings.CutPrefix(dir, stagePrefix)
		name := entryName{dir: dir}
		_, err := fmt.Sscanf(text, "%16d.%16d.%s", &name.opened, &name.number, &name.uuid)
		switch {
		case err == nil && isStage:
			l.stages = append(l.stages, name)
		case err == nil:
			l.entries = append(l.entries, name)
		case isStage || strings.HasPrefix(dir, format.TrashPrefix):
			l.trash = append(l.trash, dir)
		}
	}
	for _, file := range files {
		var writer ledger.Owner
		if _, err := fmt.Sscanf(file, writerFormat, &writer.Opened, &writer.Writer); err == nil {
			l.writers = append(l.writers, writer)
		}
	}
	return l, nil
}

// Folder returns where e's files are.
func (e Entry) Folder() chunk.Folder { return chunk.Folder{FS: e.disk, Dir: e.dir()} }

// Folders returns the folder of each cached checkpoint, by UUID.
func (c *Cache) Folders(ctx context.Context) (map[string]chunk.Folder, error) {
	byUUID := map[string]chunk.Folder{}
	var err error // only that of the writer's own folder, which comes last
	for _, disk := range append(slices.Clip(c.siblings), c.disk) {
		var l listing
		l, err = list(ctx, disk)
		for _, name := range l.entries {
			byUUID[name.uuid] = chunk.Folder{FS: disk, Dir: name.dir}
		}
	}
	return byUUID, err
}

// readEntry returns ErrCorrupt if the folder does not describe itself.
func readEntry(ctx context.Context, disk fs.DirFS, dir string) (e Entry, err error) {
	data, err := fs.ReadFile(ctx, disk, path.Join(dir, entryFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.EBADMSG) {
		return e, err
	}
	err = json.Unmarshal(data, &e)
	if err != nil || e.Receipt == nil || e.Receipt.Validate() != nil || e.dir() != dir {
		return e, format.Corruptf("%s is missing or wrong", path.Join(disk.String(), dir, entryFile))
	}
	_, files, err := fs.ListNames(ctx, disk, dir)
	e.uploaded, e.claimed = slices.Contains(files, uploadedFile), slices.Contains(files, claimedFile)
	e.disk = disk
	for _, file := range files {
		text, isRenumbered := strings.CutPrefix(file, renumberedPrefix)
		if n, ok := format.ParseNumber(text); ok && isRenumbered {
			e.renumbered = append(e.renumbered, n)
		}
	}
	return e, err
}

// Add makes a save durable in the cache. write puts its files in a folder, and
// completes the receipt. If a later writer has taken the cache over, the save is
// removed again and the error is ErrFenced.
func (c *Cache) Add(ctx context.Context, receipt *format.Manifest, follows format.Ancestor, write func(to atomicfs.Tree, dir string) error) (Entry, error) {
	e := Entry{Root: c.root, Opened: c.owner.Opened, Follows: follows.UUID, FollowsNumber: follows.Number, Receipt: receipt, disk: c.disk}
	stage := stagePrefix + e.dir()
	err := write(atomicfs.Tree{FS: c.disk}, stage)
	if err == nil {
		err = c.publishStage(ctx, stage, e)
	}
	ctx = context.WithoutCancel(ctx)
	// A successor also removes this writer's stage, so look for one after a failure too.
	if fenced := c.checkNoSuccessor(ctx); fenced != nil && (err == nil || errors.Is(fenced, format.ErrFenced)) {
		err = fenced
	}
	if err != nil {
		_ = c.disk.Remove(ctx, stage) // or the next eviction does
		c.Remove(ctx, e)
		return e, fmt.Errorf("cache %s: %w", c.disk, err)
	}
	return e, nil
}

func (c *Cache) publishStage(ctx context.Context, stage string, e Entry) error {
	data, err := json.Marshal(e)
	if err != nil {
		return err
	}
	if err := fs.WriteFile(ctx, c.disk, path.Join(stage, entryFile), data); err != nil {
		return err
	}
	return c.disk.Rename(ctx, stage, e.dir())
}

// MarkUploaded keeps a checkpoint that is later deleted on purpose from coming back.
func (c *Cache) MarkUploaded(ctx context.Context, e Entry) {
	if e.disk == c.disk {
		e.mark(ctx, uploadedFile)
	} else {
		e.mark(ctx, recoveredFile)
	}
}

// MarkClaimed records that e's writer still owned the root when e was complete.
func (e Entry) MarkClaimed(ctx context.Context) { e.mark(ctx, claimedFile) }

// MarkRenumbered records that a recovery has claimed n for e.
func (e Entry) MarkRenumbered(ctx context.Context, n int64) {
	e.mark(ctx, renumberedPrefix+format.Number(n))
}

func (e Entry) mark(ctx context.Context, file string) {
	ctx = context.WithoutCancel(ctx)
	if ok, _ := fs.IsDir(ctx, e.disk, e.dir()); ok {
		_ = fs.Touch(ctx, e.disk, path.Join(e.dir(), file))
	}
}

// Remove deletes a save that has failed, as far as the disk allows.
func (c *Cache) Remove(ctx context.Context, e Entry) {
	ctx = context.WithoutCancel(ctx)
	if ok, _ := fs.IsDir(ctx, c.disk, e.dir()); ok {
		_ = discard(ctx, c.disk, e.dir())
	}
}

func discard(ctx context.Context, disk fs.FS, dir string) error {
	return atomicfs.Tree{FS: disk}.Discard(ctx, dir)
}
