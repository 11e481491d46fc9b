package checkpoint

import (
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/roots"
)

// wouldBuryOwnWork reports whether a first copy would follow a checkpoint that only the destination has.
func (c *copier) wouldBuryOwnWork(wanted []Info) bool {
	isOwnWork := c.head.UUID != "" && c.head.Origin.Root == "" && c.headInSource() == nil
	addsAny := slices.ContainsFunc(wanted, func(info Info) bool { return c.placed[info.UUID] == 0 })
	return isOwnWork && addsAny && len(c.copied) == 0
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
