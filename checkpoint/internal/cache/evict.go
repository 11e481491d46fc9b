package cache

import (
	"context"
	"errors"
	"slices"
)

// Evict makes room after Add. needed holds the numbers of this writer's saves that
// the store still lacks, which stay whatever the policy.
func (c *Cache) Evict(ctx context.Context, needed []int64) {
	for _, sibling := range c.siblings {
		freeStored(ctx, sibling, uploadedFile)
	}
	c.siblings = nil
	l, err := list(ctx, c.disk)
	// An earlier writer's file vouches for its entries, so it goes before they do.
	for _, writer := range l.writers {
		if writer.Opened < c.owner.Opened {
			err = errors.Join(err, c.disk.Remove(ctx, writerFile(writer)))
		}
	}
	for _, dir := range l.trash {
		err = errors.Join(err, c.disk.Remove(ctx, dir))
	}
	for _, name := range slices.Concat(l.stages, planEviction(l.entries, c.options.Size)) {
		isNeeded := name.opened == c.owner.Opened && slices.Contains(needed, name.number)
		if name.opened <= c.owner.Opened && !isNeeded {
			err = errors.Join(err, discard(ctx, c.disk, name.dir))
		}
	}
	if err != nil {
		c.options.Logger.Warn("could not tidy the cache", "error", err)
	}
}

// removeUnfinished frees what earlier writers were writing, fetching or deleting when they
// were killed. Evict comes too late for that, as the first save may need the room.
func (c *Cache) removeUnfinished(ctx context.Context) {
	c.RemoveFetches()
	l, err := list(ctx, c.disk)
	for _, dir := range l.trash {
		err = errors.Join(err, c.disk.Remove(ctx, dir))
	}
	for _, name := range l.stages {
		if name.opened < c.owner.Opened {
			err = errors.Join(err, discard(ctx, c.disk, name.dir))
		}
	}
	if err != nil {
		c.options.Logger.Warn("could not tidy the cache", "error", err)
	}
}

// planEviction is the cache's policy: of entries, oldest first, it returns those that
// are not worth keeping to speed up a load. It cannot cost a save, since Evict spares
// those that are not uploaded.
func planEviction(entries []entryName, size int) []entryName {
	return entries[:max(0, len(entries)-size)]
}
