package tier

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
)

// evict removes unfinished folders, and the entries that the policy gives up.
func (c *Cache) evict(ctx context.Context, opened int64) {
	finished, unfinished, err := c.listDirs(ctx)
	for _, dir := range append(unfinished, planEviction(finished, opened, c.size)...) {
		err = errors.Join(err, ledger.Discard(ctx, c.disk, dir))
	}
	if err != nil {
		c.logger.Warn("could not tidy the cache", "error", err)
	}
}

// planEviction is the cache's policy. It keeps the writer's own newest entries,
// fills up to size with those of other writers, and returns the rest.
func planEviction(dirs []string, opened int64, size int) []string {
	var own, others []string
	for _, dir := range dirs {
		if strings.HasPrefix(dir, fmt.Sprintf("%016d.", opened)) {
			own = append(own, dir)
		} else {
			others = append(others, dir)
		}
	}
	return slices.Concat(others, own)[:max(0, len(dirs)-size)]
}
