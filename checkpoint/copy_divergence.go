package checkpoint

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/memory"
	"github.com/ckpt/ckpt/checkpoint/internal/roots"
	"github.com/ckpt/ckpt/checkpoint/internal/upload"
)

// checkHasNoOwnWork refuses a destination that has trained on by itself, as the copies would bury that.
func (c *copier) checkHasNoOwnWork(ctx context.Context) error {
	refuse := func(work string) error {
		return fmt.Errorf("the copies would bury %s in %s; copy to another root, or name the one checkpoint that a restart there is to resume from", work, c.to.FS)
	}
	if c.head.Number != 0 && c.head.Origin.Root == "" && c.headInSource() == nil {
		return refuse(fmt.Sprintf("checkpoint %d of step %d, which the source lacks,", c.head.Number, c.head.Status.Step))
	}
	isInCache, cacheErr := upload.MayHoldNewerSaves(ctx, c.to.ledger())
	isInMemory, memoryErr := memory.MayHoldSaves(ctx, c.to.ledger())
	if isInCache || isInMemory {
		return refuse("the saves that may be in the cache or memory of the last job")
	}
	return cmp.Or(cacheErr, memoryErr)
}

func (c *copier) headInSource() *Info {
	if i := slices.IndexFunc(c.source, func(info Info) bool { return info.UUID == c.head.UUID }); i >= 0 {
		return &c.source[i]
	}
	return nil
}

// warnOfDivergence tells of a destination that a restart would resume from elsewhere than
// its user thinks. isMirror means that all of the source has been copied.
func (c *copier) warnOfDivergence(isMirror bool) {
	var newest Info // the last that this call has added
	for _, copied := range c.copied {
		if !copied.Existed {
			newest = copied.To
		}
	}
	switch {
	case c.head.Number == 0:
	case newest.Number != 0 && c.isBuried(newest):
		c.warnWithWayBack(c.head.Number, fmt.Sprintf(
			"a restart in the destination now resumes from the copy of step %d, and no longer from its checkpoint %d of step %d, which keep rules may soon delete",
			newest.Status.Step, c.head.Number, c.head.Status.Step))
	case newest.Number == 0 && isMirror && c.head.UUID != newestOf(c.source).UUID:
		c.warnWithWayBack(c.placed[newestOf(c.source).UUID], fmt.Sprintf(
			"a restart in the destination resumes from its checkpoint %d of step %d, and one in the source from step %d",
			c.head.Number, c.head.Status.Step, newestOf(c.source).Status.Step))
	}
}

// isBuried reports whether head, the destination's newest until now, is not a forerunner of
// newest. One that the source has pruned is known by its Origin.
func (c *copier) isBuried(newest Info) bool {
	if original := c.headInSource(); original != nil {
		return original.Abandoned
	}
	return c.head.Origin.Root != roots.FullName(c.from.FS) || c.head.Status.Step > newest.Status.Step
}

func (c *copier) warnWithWayBack(number int64, message string) {
	c.from.logger().Warn(message, "to_change_that", fmt.Sprint("ckpt rollback DST ", number), "DST", c.to.FS.String())
}
