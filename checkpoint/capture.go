package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/receipt"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
)

// A capture is one rank's snapshots for one checkpoint, and how to store them.
type capture struct {
	receipt.Draft
	tier     tier.Tier // that takes the save, or nil if it goes straight to the store
	async    bool
	parts    []Part
	releases []func()
	hasDelta bool
	isFirst  bool // whether the root is known to have no checkpoint
}

func (s *Saver) newCapture(parts []Part, async bool) *capture {
	group := s.writer.Group
	return &capture{Draft: receipt.Draft{Rank: group.Rank, WorldSize: group.WorldSize, MaxInlineBytes: s.maxInlineBytes}, parts: parts, async: async}
}

// captureParts freezes the parts of p. After an error no snapshot is held.
func (s *Saver) captureParts(ctx context.Context, p *Pending, async bool) (c *capture, err error) {
	c = s.newCapture(p.parts, async)
	c.Reuse, c.Writer = s.options.Incremental, chunk.Writer{Compress: s.options.Compress, Meter: s.store.newMeter()}
	hasContinuer := slices.ContainsFunc(p.parts, Part.isContinuer)
	previous := s.possibleBase(hasContinuer)
	c.tier, err = tier.Admit(ctx, s.tiers, p.save, previous)
	if err := cmp.Or(errors.Join(checkParts(p.parts), p.save.Receipt.Status.Validate()), err); err != nil {
		return c, err
	}
	c.Base, p.save.Chain, err = s.chooseBase(ctx, previous, hasContinuer, c.tier != nil)
	c.isFirst = errors.Is(err, ErrNoCheckpoint)
	if err != nil && !c.isFirst {
		return c, err
	}
	var mayBeDeltas []Part
	if s.options.Deltas && c.Base != nil && s.previous != nil {
		mayBeDeltas = s.previous.parts
	}
	return c, s.snapshotParts(ctx, c, mayBeDeltas)
}

func (s *Saver) snapshotParts(ctx context.Context, c *capture, mayBeDeltas []Part) error {
	c.hasDelta = false
	for _, part := range c.parts {
		request := CaptureRequest{Async: c.async, Writer: s.writer.Owner.Writer, Rank: s.writer.Group.Rank, WorldSize: s.writer.Group.WorldSize}
		request.Delta = slices.ContainsFunc(mayBeDeltas, part.isSame)
		if continuer, ok := part.State.(Continuer); ok {
			request.Delta = c.mayContinue(part.Name, continuer)
		}
		snapshot, err := part.State.Capture(ctx, request)
		if err == nil {
			err = c.add(part.Name, snapshot, request)
		}
		if err != nil {
			c.release()
			return fmt.Errorf("capture part %q: %w", part.Name, err)
		}
		c.hasDelta = c.hasDelta || snapshot.Delta
	}
	if err := c.CheckLimits(); err != nil {
		c.release()
		return err
	}
	return nil
}

// baseNumber returns the checkpoint that c may refer to, or 0.
func (c *capture) baseNumber() int64 {
	if c.Base == nil || !c.Reuse && !c.hasDelta {
		return 0
	}
	return c.Base.Number
}

// isSame reports whether other is the same state under the same name. A delta of one
// table on top of another would be no state at all.
func (p Part) isSame(other Part) bool {
	return p.Name == other.Name && reflect.ValueOf(p.State).Comparable() && p.State == other.State
}

func (p Part) isContinuer() bool {
	_, ok := p.State.(Continuer)
	return ok
}

func (c *capture) mayContinue(part string, state Continuer) bool {
	if c.Base != nil {
		if i := slices.IndexFunc(c.Base.Shares, func(share format.Share) bool { return share.Part == part }); i >= 0 {
			return state.Continues(c.Base.Shares[i].Meta)
		}
	}
	if c.Base != nil || c.isFirst {
		state.Continues(nil)
	}
	return false
}

func checkParts(parts []Part) error {
	seen := map[string]bool{}
	for _, part := range parts {
		folded := strings.ToLower(part.Name)
		switch {
		case !format.IsPartName(part.Name):
			return fmt.Errorf("invalid part name %q: use up to 100 letters, digits, '_', '-' and '.', with no '.' first", part.Name)
		case seen[folded]:
			return fmt.Errorf("two parts are named %q", part.Name)
		case part.State == nil:
			return fmt.Errorf("part %q has no state", part.Name)
		}
		seen[folded] = true
	}
	return nil
}

func (c *capture) add(part string, s *Snapshot, request CaptureRequest) error {
	if s == nil {
		return errors.New("it returned no snapshot")
	}
	plain := receipt.Snapshot{Part: part, Kind: s.Kind, Shared: s.Shared, Meta: s.Meta, Detail: s.Detail, Delta: s.Delta, Findings: s.Findings, Ready: s.Ready}
	for _, shard := range s.Shards {
		plain.Shards = append(plain.Shards, receipt.Shard(shard))
	}
	for _, file := range s.Files {
		plain.Files = append(plain.Files, receipt.File(file))
	}
	c.Snapshots, c.releases = append(c.Snapshots, plain), append(c.releases, s.Release)
	return plain.Check(request.Delta)
}

// release may be called more than once.
func (c *capture) release() {
	for _, release := range c.releases {
		if release != nil {
			release()
		}
	}
	c.Snapshots, c.releases = nil, nil
}
