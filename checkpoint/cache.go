package checkpoint

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/fs"
)

const (
	cacheStagePrefix = "stage-"
	// Part names cannot start with a dot, so these collide with none.
	cacheEntryFile    = ".entry.json"
	cacheUploadedFile = ".uploaded"
)

// A cache holds one rank's newest saves to one root. Each is a folder named
// OPENED.NUMBER.UUID, with the files laid out as in the store.
type cache struct {
	disk  *fs.LocalFS
	store Store // of disk
	size  int
	// follows is the UUID of the store's newest checkpoint when the writer opened.
	follows string
}

type cacheEntry struct {
	Opened  int64     `json:"opened"`
	Follows string    `json:"follows"`
	Own     *manifest `json:"manifest"`

	uploaded bool
}

func (e cacheEntry) dir() string {
	return fmt.Sprintf("%016d.%016d.%s", e.Opened, e.Own.Number, e.Own.UUID)
}

func newCache(remote Store, options Options) *cache {
	name := remote.FS.String()
	if abs, err := filepath.Abs(name); err == nil && !strings.Contains(name, ":") {
		name = abs // jobs in two folders may call their roots the same
	}
	root := fmt.Sprintf("%x", checksumOf([]byte(name)))
	disk := fs.Local(filepath.Join(options.CacheDir, root, rankDir(options.Ranks.Rank)))
	return &cache{disk: disk, store: Store{disk, remote.Logger, remote.Progress}, size: options.CacheSize}
}

// list returns the finished folders, oldest first, and the unfinished ones.
func (c *cache) list(ctx context.Context) (finished, unfinished []string, err error) {
	dirs, _, err := fs.ListNames(ctx, c.disk, ".")
	if err != nil {
		return nil, nil, fmt.Errorf("the cache folder is unusable: %w", err)
	}
	for _, dir := range dirs {
		if strings.HasPrefix(dir, cacheStagePrefix) || strings.HasPrefix(dir, trashPrefix) {
			unfinished = append(unfinished, dir)
		} else if strings.Count(dir, ".") == 2 {
			finished = append(finished, dir)
		}
	}
	return finished, unfinished, nil
}

// folders maps the UUID of each cached checkpoint to its folder.
func (c *cache) folders(ctx context.Context) (map[string]string, error) {
	dirs, _, err := c.list(ctx)
	byUUID := map[string]string{}
	for _, dir := range dirs {
		byUUID[strings.TrimPrefix(path.Ext(dir), ".")] = dir
	}
	return byUUID, err
}

// entries returns the readable entries, oldest first.
func (c *cache) entries(ctx context.Context) ([]cacheEntry, error) {
	dirs, _, err := c.list(ctx)
	if err != nil {
		return nil, err
	}
	var entries []cacheEntry
	for _, dir := range dirs {
		data, err := fs.ReadFile(ctx, c.disk, path.Join(dir, cacheEntryFile))
		if ignoreMissing(err) != nil {
			return nil, err
		}
		var e cacheEntry
		if json.Unmarshal(data, &e) != nil || e.Own == nil || e.Own.validate() != nil || e.dir() != dir {
			c.store.warn("ignoring a damaged cache entry", "folder", dir)
			continue
		}
		if e.uploaded, err = fs.Exists(ctx, c.disk, path.Join(dir, cacheUploadedFile)); err != nil {
			return nil, err
		}
		entries = append(entries, e)
	}
	return entries, nil
}

// add makes a save durable in the cache, and only then evicts older ones.
func (c *cache) add(ctx context.Context, e cacheEntry, write func(store Store, dir string) error) error {
	stage := cacheStagePrefix + e.Own.UUID
	err := write(c.store, stage)
	if err == nil {
		err = c.finish(ctx, stage, e)
	}
	if err != nil {
		_ = c.disk.Remove(context.WithoutCancel(ctx), stage) // or the next eviction does
		return fmt.Errorf("cache %s: %w", c.disk, err)
	}
	c.evict(ctx, e.Opened)
	return nil
}

func (c *cache) finish(ctx context.Context, stage string, e cacheEntry) error {
	data, err := json.Marshal(e)
	if err != nil {
		return err
	}
	if err := fs.WriteFile(ctx, c.disk, path.Join(stage, cacheEntryFile), data); err != nil {
		return err
	}
	return c.disk.Rename(ctx, stage, e.dir())
}

// evict keeps the writer's own newest entries, and fills up with the others'.
func (c *cache) evict(ctx context.Context, opened int64) {
	finished, litter, err := c.list(ctx)
	var own, others []string
	for _, dir := range finished {
		if strings.HasPrefix(dir, fmt.Sprintf("%016d.", opened)) {
			own = append(own, dir)
		} else {
			others = append(others, dir)
		}
	}
	for _, dir := range append(litter, slices.Concat(others, own)[:max(0, len(finished)-c.size)]...) {
		err = errors.Join(err, c.store.discard(ctx, dir))
	}
	if err != nil {
		c.store.warn("could not tidy the cache", "error", err)
	}
}

func (s *Saver) saveThroughCache(ctx context.Context, p, before *Pending, c *capture, write func(Store, string) error) {
	entry := cacheEntry{Opened: s.owner.Opened, Follows: s.cache.follows, Own: p.own}
	err := s.cache.add(ctx, entry, write)
	c.release()
	if err == nil {
		p.cached = s.store.describe(p.own.Number, slot{manifest: p.own})
		p.cached.Uploading = true
	} else {
		p.cacheErr = fmt.Errorf("save checkpoint %d: %w", p.own.Number, err)
		p.chain.broken.Store(true)
	}
	close(p.written)

	baseFailed := false
	if before != nil {
		<-before.done
		baseFailed = before.err != nil && before.chain == p.chain
	}
	if err == nil && baseFailed {
		err = errors.New("the checkpoint that it builds on was not uploaded")
	}
	info, err := s.upload(s.background, p.rounds, entry, p.own, err)
	if err != nil && p.cacheErr == nil {
		s.store.warn("a checkpoint is in the cache, but its upload failed", "number", p.own.Number, "error", err)
	}
	p.finish(info, err)
}

// upload commits a cached save as own.
func (s *Saver) upload(ctx context.Context, r *rounds, e cacheEntry, own *manifest, failed error) (Info, error) {
	info, err := s.commit(ctx, r, own, failed, func(dir string) error {
		return copyObjects(ctx, Store{FS: s.cache.disk}.newReader(), e.dir(), own, func(ctx context.Context, name string, file *StoredFile) error {
			return s.store.createPrivate(ctx, path.Join(dir, name), file.Size(), file.writer(ctx))
		})
	})
	if err == nil {
		// Without the mark, a checkpoint deleted on purpose would come back.
		if ok, _ := fs.IsDir(ctx, s.cache.disk, e.dir()); ok {
			_ = fs.Touch(ctx, s.cache.disk, path.Join(e.dir(), cacheUploadedFile))
		}
	}
	return info, err
}
