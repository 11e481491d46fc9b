// Package tier owns the cache: the local folder where a save becomes durable before
// it is uploaded. It decides what stays there (evict.go), and what a restarted job
// uploads of what it finds (recovery.go). It never writes to the store.
//
// An entry appears whole or not at all, and an older one goes only after a newer one
// is durable.
package tier

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"path"
	"path/filepath"
	"strings"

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
)

// A Cache holds one rank's newest saves to one root.
type Cache struct {
	disk   *fs.LocalFS
	size   int
	logger *slog.Logger
}

// New returns a rank's cache of size entries for root, below dir. It does no I/O.
func New(dir string, root fs.FS, rank, size int, logger *slog.Logger) *Cache {
	name := root.String()
	if abs, err := filepath.Abs(name); err == nil && !strings.Contains(name, ":") {
		name = abs // jobs in two folders may call their roots the same
	}
	key := fmt.Sprintf("%x", format.ChecksumOf([]byte(name)))
	return &Cache{disk: fs.Local(filepath.Join(dir, key, format.RankDir(rank))), size: size, logger: logger}
}

// An Entry is one cached save: a folder named OPENED.NUMBER.UUID, with the files
// laid out as in the store.
type Entry struct {
	// Opened is the first number that its writer claimed.
	Opened int64 `json:"opened"`
	// Follows is the UUID of the store's newest checkpoint when its writer opened.
	Follows string           `json:"follows"`
	Receipt *format.Manifest `json:"manifest"`

	Uploaded bool `json:"-"`
}

func (e Entry) dir() string {
	return fmt.Sprintf("%016d.%016d.%s", e.Opened, e.Receipt.Number, e.Receipt.UUID)
}

// listDirs returns the finished folders, oldest first, and the unfinished ones.
func (c *Cache) listDirs(ctx context.Context) (finished, unfinished []string, err error) {
	dirs, _, err := fs.ListNames(ctx, c.disk, ".")
	if err != nil {
		return nil, nil, fmt.Errorf("the cache folder is unusable: %w", err)
	}
	for _, dir := range dirs {
		if strings.HasPrefix(dir, stagePrefix) || strings.HasPrefix(dir, format.TrashPrefix) {
			unfinished = append(unfinished, dir)
		} else if strings.Count(dir, ".") == 2 {
			finished = append(finished, dir)
		}
	}
	return finished, unfinished, nil
}

// Folder returns where e's files are.
func (c *Cache) Folder(e Entry) chunk.Folder { return chunk.Folder{FS: c.disk, Dir: e.dir()} }

// Folders returns the folder of each cached checkpoint, by UUID.
func (c *Cache) Folders(ctx context.Context) (map[string]chunk.Folder, error) {
	dirs, _, err := c.listDirs(ctx)
	byUUID := map[string]chunk.Folder{}
	for _, dir := range dirs {
		byUUID[strings.TrimPrefix(path.Ext(dir), ".")] = chunk.Folder{FS: c.disk, Dir: dir}
	}
	return byUUID, err
}

// Entries returns the readable entries, oldest first.
func (c *Cache) Entries(ctx context.Context) ([]Entry, error) {
	dirs, _, err := c.listDirs(ctx)
	if err != nil {
		return nil, err
	}
	var entries []Entry
	for _, dir := range dirs {
		data, err := fs.ReadFile(ctx, c.disk, path.Join(dir, entryFile))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		var e Entry
		err = json.Unmarshal(data, &e)
		if err != nil || e.Receipt == nil || e.Receipt.Validate() != nil || e.dir() != dir {
			c.logger.Warn("ignoring a damaged cache entry", "folder", dir)
			continue
		}
		e.Uploaded, err = fs.Exists(ctx, c.disk, path.Join(dir, uploadedFile))
		if err != nil {
			return nil, err
		}
		entries = append(entries, e)
	}
	return entries, nil
}

// Add makes a save durable in the cache, and only then evicts older ones. write puts
// the files in a folder, and completes e.Receipt.
func (c *Cache) Add(ctx context.Context, e Entry, write func(chunk.Folder) error) error {
	stage := stagePrefix + e.Receipt.UUID
	err := write(chunk.Folder{FS: c.disk, Dir: stage})
	if err == nil {
		err = c.publishStage(ctx, stage, e)
	}
	if err != nil {
		_ = c.disk.Remove(context.WithoutCancel(ctx), stage) // or the next eviction does
		return fmt.Errorf("cache %s: %w", c.disk, err)
	}
	c.evict(ctx, e.Opened)
	return nil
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
	if ok, _ := fs.IsDir(ctx, c.disk, e.dir()); ok {
		_ = fs.Touch(ctx, c.disk, path.Join(e.dir(), uploadedFile))
	}
}

// Remove deletes an entry.
func (c *Cache) Remove(ctx context.Context, e Entry) error {
	return ledger.Discard(ctx, c.disk, e.dir())
}
