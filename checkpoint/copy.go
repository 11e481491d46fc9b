package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/checkpoint/internal/roots"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/fs"
)

// A Copied is one checkpoint that [Store.CopyTo] dealt with.
type Copied struct {
	From, To Info
	// Existed means that the destination had it already.
	Existed bool
}

// CopyTo copies the numbered checkpoints and their ancestors to another store. With
// no numbers it copies all that are newer than the newest that both stores hold, and
// not abandoned.
//
// Every byte is verified on the way, and each checkpoint appears whole or not at
// all. It records its Origin, and keeps its UUID, pin and annotations, and its number
// unless the destination has gone past that. A copy that was cut short goes on from the
// files it had finished. Like Open, copying fences the destination's writer. If the destination
// has trained on by itself, a call with no numbers is refused, and any other warns the Logger.
//
// Damaged checkpoints are passed over, and reported as ErrCorrupt at the end.
func (s Store) CopyTo(ctx context.Context, destination fs.FS, numbers ...int64) ([]Copied, error) {
	ctx, end := s.begin(ctx)
	defer end()
	c := &copier{from: s, to: Store{FS: destination, Logger: s.Logger}}
	for {
		copied, err := c.copyListed(ctx, numbers)
		// The newest is pruned only in favour of a newer one, which is then wanted too.
		if err != nil || !c.missedNewest {
			c.warnOfDivergence(len(numbers) == 0 && err == nil)
			return copied, err
		}
	}
}

// copyListed copies what one listing of the source shows, and returns all that
// the copier has dealt with so far.
func (c *copier) copyListed(ctx context.Context, numbers []int64) ([]Copied, error) {
	c.missedNewest = false
	if err := c.listDestination(ctx); err != nil {
		return c.copied, err
	}
	wanted, err := c.selectCheckpoints(ctx, numbers)
	if err != nil {
		return c.copied, err
	}
	if len(numbers) == 0 && len(c.copied) == 0 && slices.ContainsFunc(wanted, c.isMissing) {
		if err := c.checkHasNoOwnWork(ctx); err != nil {
			return nil, err
		}
	}
	var damage []error
	for _, info := range wanted {
		if slices.ContainsFunc(c.copied, func(done Copied) bool { return done.From.UUID == info.UUID }) {
			continue
		}
		result, err := c.copyOrCheck(ctx, info)
		c.missedNewest = errors.Is(err, ErrNoCheckpoint) // a prune took it meanwhile
		switch {
		case err == nil:
			c.copied = append(c.copied, result)
		case errors.Is(err, ErrCorrupt):
			damage = append(damage, err)
		case !c.missedNewest || slices.Contains(numbers, info.Number):
			return c.copied, err
		}
	}
	return c.copied, errors.Join(damage...)
}

// A copier is one call of CopyTo.
type copier struct {
	from, to Store
	// existing is what the destination held at the start, by UUID.
	existing map[string]Info
	// placed is the number that each UUID has in the destination by now.
	placed map[string]int64
	copied []Copied
	// source is the last listing of that, and head the destination's newest readable one before any copy.
	source []Info
	head   *Info
	// missedNewest means that the last wanted checkpoint was pruned before it was copied.
	missedNewest bool
}

func (c *copier) isMissing(info Info) bool { return c.placed[info.UUID] == 0 }

func (c *copier) listDestination(ctx context.Context) error {
	infos, err := c.to.List(ctx)
	if c.head == nil {
		c.head = new(newestOf(slices.DeleteFunc(slices.Clone(infos), func(info Info) bool { return info.UUID == "" })))
	}
	c.existing, c.placed = map[string]Info{}, map[string]int64{}
	for _, info := range infos {
		if info.UUID != "" {
			c.existing[info.UUID], c.placed[info.UUID] = info, info.Number
		}
	}
	return err
}

// selectCheckpoints returns the checkpoints to copy or to report as present, oldest first.
func (c *copier) selectCheckpoints(ctx context.Context, numbers []int64) ([]Info, error) {
	infos, err := c.from.List(ctx)
	if err != nil {
		return nil, err
	} else if len(infos) == 0 {
		return nil, c.from.errEmpty()
	}
	c.source = slices.Clone(infos)
	wanted := map[int64]bool{}
	for _, n := range numbers {
		// Going by the listing, since a second look could name one that is not in it.
		n = cmp.Or(n, newestOf(infos).Number)
		if !slices.ContainsFunc(infos, func(info Info) bool { return info.Number == n }) {
			return nil, fmt.Errorf("%w numbered %d in %s", ErrNoCheckpoint, n, c.from.FS)
		}
		wanted[n] = true
	}
	// Older ones that the destination lacks were pruned there. Copied again, they
	// would pass for its newest.
	passedShared := false
	for _, info := range slices.Backward(infos) {
		shared := !c.isMissing(info)
		passedShared = passedShared || shared && !info.Abandoned
		if len(numbers) == 0 && !info.Abandoned && (shared || !passedShared) {
			wanted[info.Number] = true
		}
		if passedShared && !shared && slices.Contains(numbers, info.Number) {
			return nil, fmt.Errorf("the destination has a later checkpoint than %d, and would be rolled back; copy it to another root", info.Number)
		}
		if wanted[info.Number] && !shared {
			for _, n := range info.Ancestors {
				wanted[n] = true
			}
		}
	}
	return slices.DeleteFunc(infos, func(info Info) bool { return !wanted[info.Number] }), nil
}

func (c *copier) copyOrCheck(ctx context.Context, info Info) (Copied, error) {
	if existing, ok := c.existing[info.UUID]; ok {
		err := cmp.Or(existing.Problem, c.to.ledger().Objects.CheckNumberPresent(ctx, existing.Number))
		if errors.Is(err, ErrCorrupt) {
			err = fmt.Errorf("the copy in %s is bad; remove its folder and copy again: %w", c.to.FS, err)
		}
		if err == nil {
			existing, err = c.copyPinAndAnnotations(ctx, info, existing)
		}
		return Copied{From: info, To: existing, Existed: true}, err
	}
	made, err := c.copyCheckpoint(ctx, info)
	if errors.Is(err, ErrCorrupt) {
		// It is not damage if a prune took it meanwhile.
		if _, gone := c.from.ledger().Slots.ReadCheckpoint(ctx, info.Number); errors.Is(gone, ErrNoCheckpoint) {
			return Copied{}, gone
		}
	}
	if err != nil {
		return Copied{}, fmt.Errorf("copy checkpoint %d: %w", info.Number, err)
	}
	c.placed[info.UUID] = made.Number
	return Copied{From: info, To: made}, nil
}

// copyCheckpoint is a save whose files come from another store: claim, write and commit.
func (c *copier) copyCheckpoint(ctx context.Context, info Info) (Info, error) {
	slot, err := c.from.ledger().Slots.ReadCheckpoint(ctx, info.Number)
	if err != nil || slot.Unreadable != nil {
		return Info{}, errors.Join(err, slot.Unreadable)
	}
	m, err := slot.Manifest.Renumber(0, c.placed)
	if err != nil {
		return Info{}, err
	}
	root, err := ledger.Establish(ctx, c.to.ledger().Tree.FS)
	if err != nil {
		return Info{}, err
	}
	owner, err := root.OpenForCopy(ctx, slot.Manifest)
	if err != nil {
		return Info{}, err
	}
	lost, err := tier.GiveUp(ctx, Options{}.tierKinds(), root, owner)
	if err != nil {
		return Info{}, err
	}
	for _, loss := range lost {
		c.from.logger().Warn("the copy takes the place of saves that never reached the destination", "saves", loss)
	}
	m.Number, m.Origin = owner.Opened, format.Origin{Root: roots.FullName(c.from.FS), Number: info.Number}
	if err := c.copyFiles(ctx, root, info, m); err != nil {
		return Info{}, err
	}
	// An ancestor that was not the newest here may have been pruned meanwhile.
	for _, a := range m.Ancestors {
		if _, err := c.to.ledger().Slots.ReadCheckpoint(ctx, a.Number); err != nil {
			return Info{}, fmt.Errorf("its base is gone from the destination; copy again: %v", err) //nolint:errorlint // the source does have the checkpoint
		}
	}
	if err := root.Commit(ctx, owner, m); err != nil {
		return Info{}, err
	}
	return c.copyPinAndAnnotations(ctx, info, c.to.describe(m.Summarize()))
}

// copyPinAndAnnotations follows the commit, so it is repeated for a copy that exists already.
func (c *copier) copyPinAndAnnotations(ctx context.Context, original, duplicate Info) (Info, error) {
	if original.Pinned && !duplicate.Pinned {
		if err := c.to.Pin(ctx, duplicate.Number); err != nil {
			return duplicate, err
		}
		duplicate.Pinned = true
	}
	if original.Health.Scanned && !duplicate.Health.Scanned {
		if err := c.to.RecordHealth(ctx, duplicate.Number, original.Health); err != nil {
			return duplicate, err
		}
		duplicate.Health = original.Health
	}
	if duplicate.Status.Equal(original.Status) {
		return duplicate, nil
	}
	return c.copyAnnotations(ctx, original, duplicate)
}

// copyAnnotations gives a copy the metrics and labels that its original has gained. A name
// that the two were annotated with separately keeps the copy's value.
func (c *copier) copyAnnotations(ctx context.Context, original, duplicate Info) (Info, error) {
	slot, err := c.to.ledger().Slots.ReadCheckpoint(ctx, duplicate.Number)
	if err != nil || slot.Manifest == nil {
		return duplicate, err
	}
	gain := format.Gained(slot.Manifest.Status, original.Status, duplicate.Status)
	if len(gain.Metrics)+len(gain.Labels) == 0 {
		return duplicate, nil
	}
	annotated, err := c.to.annotate(ctx, duplicate.Number, gain)
	duplicate.Status = annotated.Status
	return duplicate, err
}

func (c *copier) copyFiles(ctx context.Context, to ledger.Ledger, source Info, m *format.Manifest) error {
	meter := c.from.newMeter()
	meter.Expect(source.StoredBytes)
	from := chunk.Folder{FS: c.from.FS, Dir: format.CheckpointDir(source.Number)}
	return chunk.NewReader(meter, nil).CopyObjects(ctx, m, from, func(ctx context.Context, name string, size int64, write func(io.Writer) error) error {
		return to.CreateOnce(ctx, m, name, size, write)
	})
}
