package checkpoint

import (
	"context"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/internal/incompatible"
)

// A stager stages what is wanted of a checkpoint. It returns what it has staged
// even when it fails.
type stager func(ctx context.Context, c *Checkpoint) (stagedParts, error)

// A wholeRestorer is a part's State that takes whatever parts a checkpoint has, as a Python load does.
type wholeRestorer interface {
	RestoreWhole(context.Context, *Checkpoint) (*Staged, error)
}

func stageParts(parts []Part, rank, worldSize int) stager {
	return func(ctx context.Context, c *Checkpoint) (staged stagedParts, err error) {
		for _, part := range parts {
			if _, isWhole := part.State.(wholeRestorer); !isWhole && c.Source(part.Name) == nil {
				return nil, incompatible.Errorf("it has no part %q, only %q", part.Name, c.Parts())
			}
		}
		c.meter.Expect(c.Info.Bytes / int64(worldSize))
		for _, part := range parts {
			var one *Staged
			if whole, isWhole := part.State.(wholeRestorer); isWhole {
				one, err = whole.RestoreWhole(ctx, c)
			} else if one, err = part.State.Restore(ctx, &Source{c.Source(part.Name).Shares, rank, worldSize}); err != nil {
				err = fmt.Errorf("part %q: %w", part.Name, err)
			}
			if err != nil {
				return staged, err
			}
			if one != nil {
				staged = append(staged, one)
			}
		}
		return staged, nil
	}
}

// stagedParts is what one rank has staged of a checkpoint.
type stagedParts []*Staged

func (parts stagedParts) overwrites() bool {
	return slices.ContainsFunc(parts, func(part *Staged) bool { return part.Overwrite != nil })
}

func (parts stagedParts) overwrite(ctx context.Context) error {
	for _, part := range parts {
		if part.Overwrite == nil {
			continue
		}
		if err := part.Overwrite(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (parts stagedParts) apply() {
	for _, part := range parts {
		if part.Apply != nil {
			part.Apply()
		}
	}
}

func (parts stagedParts) discard() {
	for _, part := range parts {
		if part.Discard != nil {
			part.Discard()
		}
	}
}
