package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

// Load restores the given parts, which need not be all that were saved, from one
// checkpoint, without writing to the store. For Newest it falls back past damaged
// checkpoints; a number never falls back. If it fails, live state is unchanged,
// unless a part has opted to load in place.
func (s Store) Load(ctx context.Context, number int64, parts ...Part) (Info, error) {
	if err := checkParts(parts); err != nil {
		return Info{}, err
	}
	return loader{store: s, rounds: alone().begin(), stage: stageParts(parts, 0, 1)}.load(ctx, number)
}

func checkParts(parts []Part) error {
	seen := map[string]bool{}
	for _, part := range parts {
		switch folded := strings.ToLower(part.Name); {
		case !isPartName(part.Name):
			return fmt.Errorf("invalid part name %q: use up to 100 letters, digits, '_', '-' and '.', with no '.' first", part.Name)
		case seen[folded]:
			return fmt.Errorf("two parts are named %q", part.Name)
		case part.State == nil:
			return fmt.Errorf("part %q has no state", part.Name)
		default:
			seen[folded] = true
		}
	}
	return nil
}

// A stager stages what is wanted of a checkpoint. It returns what it has staged
// even when it fails.
type stager func(ctx context.Context, c *Checkpoint) ([]*Staged, error)

func stageParts(parts []Part, rank, worldSize int) stager {
	return func(ctx context.Context, c *Checkpoint) (staged []*Staged, err error) {
		for _, part := range parts {
			if c.Source(part.Name) == nil {
				return nil, incompatiblef("it has no part %q, only %q", part.Name, c.Parts())
			}
		}
		c.progress.expect(c.Info.Bytes / int64(worldSize))
		for _, part := range parts {
			one, err := part.State.Restore(ctx, &Source{c.Source(part.Name).Shares, rank, worldSize})
			if err != nil {
				return staged, fmt.Errorf("part %q: %w", part.Name, err)
			}
			if one != nil {
				staged = append(staged, one)
			}
		}
		return staged, nil
	}
}

// A loader is one rank's side of a load.
type loader struct {
	store  Store
	rounds *rounds
	stage  stager
	cache  *cache
	// marksDamage is set for writers, whose prunes must not count on a bad checkpoint.
	marksDamage bool
}

func (l loader) load(ctx context.Context, number int64) (Info, error) {
	var damaged []int64
	var damage []error
	var lastTried int64
	var lastErr error
	for {
		// Rank 0 says what became of the last candidate, and names the next.
		type verdict struct {
			Next        int64
			LastDamaged bool
		}
		var found slot
		v, err := decide(ctx, l.rounds, struct{}{}, nil, func([]struct{}) (v verdict, err error) {
			if lastErr != nil {
				// Files also go missing when a checkpoint is pruned under its reader.
				again, err := l.store.look(ctx, lastTried)
				if v.LastDamaged = again.isCheckpoint(); err != nil {
					return v, err
				}
			}
			skip := damaged
			if v.LastDamaged {
				skip = append(skip, lastTried)
				if l.marksDamage {
					l.store.markDamaged(ctx, lastTried)
				}
			}
			if number == Newest {
				v.Next, found, err = l.store.newest(ctx, skip)
			} else if !v.LastDamaged {
				v.Next, found, err = l.store.find(ctx, number)
			}
			return v, err
		})
		if err != nil {
			return Info{}, err
		}
		if v.LastDamaged {
			damaged, damage = append(damaged, lastTried), append(damage, lastErr)
		}
		if v.Next == 0 && len(damage) > 0 {
			return Info{}, errors.Join(damage...)
		} else if v.Next == 0 {
			return Info{}, l.store.errNone()
		}
		if v.LastDamaged {
			l.store.warn("skipping a damaged checkpoint", "number", lastTried, "error", lastErr)
		}

		info, err := l.try(ctx, v.Next, found)
		if err == nil {
			for i, n := range damaged {
				if n > info.Number { // or else a newer one has been committed meanwhile
					info.Skipped = append(info.Skipped, damage[i])
				}
			}
			return info, nil
		}
		lastTried, lastErr = v.Next, fmt.Errorf("load checkpoint %d: %w", v.Next, err)
		if !errors.Is(err, ErrCorrupt) {
			// An older checkpoint would only hide this failure.
			return Info{}, lastErr
		}
	}
}

// try loads checkpoint n on all ranks or on none. Only rank 0 has read its slot.
func (l loader) try(ctx context.Context, n int64, found slot) (info Info, err error) {
	var staged []*Staged
	c, err := l.open(ctx, n, found)
	if err == nil {
		staged, err = l.stage(ctx, c)
	}
	if err = agree(ctx, l.rounds, err); err == nil {
		for _, one := range staged {
			if err == nil && one.Overwrite != nil {
				err = one.Overwrite(ctx)
			}
		}
		err = agree(ctx, l.rounds, err)
	}
	for _, one := range staged {
		if err == nil && one.Apply != nil {
			one.Apply()
		} else if err != nil && one.Discard != nil {
			one.Discard()
		}
	}
	if err != nil {
		return Info{}, err
	}
	return c.Info, nil
}

func (l loader) open(ctx context.Context, n int64, found slot) (c *Checkpoint, err error) {
	if !found.isCheckpoint() {
		if found, err = l.store.look(ctx, n); err != nil {
			return nil, err
		} else if !found.isCheckpoint() {
			return nil, corruptf("%s is missing", checkpointDir(n))
		}
	}
	r := l.store.newReader()
	if l.cache != nil {
		r.cache = l.cache.disk
		if r.cached, err = l.cache.folders(ctx); err != nil {
			return nil, err
		}
	}
	return r.open(ctx, n, found)
}
