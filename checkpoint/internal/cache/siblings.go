package cache

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/realpath"
)

// A sibling is a folder with this root's identity and another place. It was left by a writer that
// spelled the root otherwise, or belongs to a byte-for-byte copy of the root, which may be alive.
// Nothing tells the two apart, so a writer reads its siblings, and neither fences nor takes from them.

// hashPlaces names a root by its path or URL: with links resolved, and as earlier releases did.
func hashPlaces(root fs.FS) (place, unresolved string) {
	hash := func(name string) string { return fmt.Sprintf("%x", format.ChecksumOf([]byte(name))) }
	name := root.String()
	abs, err := filepath.Abs(name) // jobs in two folders may call their roots the same
	if err != nil || strings.Contains(name, ":") {
		return hash(name), hash(name)
	}
	if resolved, err := realpath.Of(abs); err == nil {
		return hash(resolved), hash(abs)
	}
	return hash(abs), hash(abs)
}

// visitOtherFolders finds the siblings, and tidies the folders of other roots at this root's places.
func (c *Cache) visitOtherFolders(ctx context.Context, places ...string) error {
	dirs, _, err := fs.ListNames(ctx, c.options.Disk(c.options.Dir), ".")
	for _, dir := range dirs {
		place, identity, _ := strings.Cut(dir, ".")
		switch {
		case dir == c.rootDir:
		case identity == c.root:
			c.siblings = append(c.siblings, c.options.rankDisk(dir))
		case identity != "" && slices.Contains(places, place):
			c.tidyOtherRoot(ctx, c.options.rankDisk(dir))
		}
	}
	return err
}

// tidyOtherRoot frees the copies that belong to another root of the same name. That
// root may have been emptied, or be alive at another endpoint, so the saves that it
// lacks have to stay.
func (c *Cache) tidyOtherRoot(ctx context.Context, other fs.FS) {
	freeStored(ctx, other, uploadedFile)
	if l, _ := list(ctx, other); len(l.stages)+len(l.entries) > 0 {
		c.options.Logger.Warn("the cache holds saves that were never uploaded to another root of this name; delete the folder if that root was emptied",
			"folder", other.String())
	}
}

// isAheadOf reports whether l has seen a number that the root had not reached when it was opened
// under the number opened. Then l comes from a copy of the root that has gone its own way.
func (l Leftovers) isAheadOf(opened int64) bool {
	var lastWriter int64
	for _, writer := range l.writers {
		lastWriter = max(lastWriter, writer.Opened)
	}
	return lastWriter >= opened || slices.ContainsFunc(l.Entries, func(e Entry) bool {
		// An earlier writer's save may have been recovered under a lower number than its own.
		wasClaimed := e.claimed || e.uploaded && e.Opened >= lastWriter
		return e.FollowsNumber >= opened || wasClaimed && e.Receipt.Number >= opened
	})
}
