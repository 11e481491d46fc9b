package memory

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/slots"
	"github.com/ckpt/ckpt/health"
)

// Restore loads a save from its folder on all ranks, or fails on all.
type Restore func(*format.Manifest, chunk.Folder) error

// A Loaded is the result of Load.
type Loaded struct {
	// Source is "memory" or "peer", or empty if no save has been loaded.
	Source string
	// Lost then says why, if the memory held saves that are newer than the store's.
	Lost error
}

// Load restores the newest whole save, if that is newer than the store's newest, and than those that only a cache has.
func (m *Memory) Load(ctx context.Context, op *collective.Operation, unstored []*format.Manifest, restore Restore) (loaded Loaded, _ error) {
	var calls, cached int64
	for _, save := range unstored {
		cached = max(cached, save.Number)
	}
	m.update(func() { calls = m.calls })
	if calls == 0 && len(m.note.Inherited) == 0 {
		return Loaded{}, nil
	}
	if !m.canReachAll() && calls == 0 {
		return Loaded{}, nil // Open has uploaded what it inherited
	}
	whyNone, err := m.tryNewest(ctx, func() *collective.Operation { return op }, cached, false, func(c candidate) error {
		if !m.canReachAll() {
			return errOutOfReach
		}
		shares := m.openShares(c)
		err := restore(c.Manifest, chunk.Folder{FS: shares, Dir: "."})
		if err == nil {
			loaded.Source = shares.source()
			m.update(func() { m.keep = c.ID })
		} else if !errors.Is(err, format.ErrCorrupt) {
			// No listing of the root shows this save.
			err = fmt.Errorf("load step %d from memory (`ckpt free-memory %s` gives it up): %w", c.ID.Step, m.options.Dir, err)
		}
		return err
	})
	if errors.Is(err, errOutOfReach) {
		whyNone, err = err, nil
	}
	if whyNone != nil {
		loaded.Lost = fmt.Errorf("%s%w", lossPrefix, whyNone)
		m.logger.Warn(loaded.Lost.Error())
	}
	return loaded, err
}

var errOutOfReach = errors.New("without copies, a running job's hosts cannot read each other's memory")

// A choice is rank 0's answer to what the hosts hold.
type choice struct {
	Candidate *candidate `json:"candidate,omitempty"`
	WhyNone   string     `json:"why_none,omitempty"`
}

// tryNewest passes one candidate after another to try, until one does not fail by damage.
//
// The first try trusts the slots, since a load checks every byte anyway. After damage each
// host checks all its slots and leaves out the bad ones, so that their other copies are used.
func (m *Memory) tryNewest(ctx context.Context, nextOp func() *collective.Operation, cached int64, mustVerify bool, try func(candidate) error) (whyNone, _ error) {
	var failed []slots.ID
	var damage error
	for {
		held, err := m.listHost(ctx, mustVerify)
		next, err := collective.Decide(ctx, nextOp(), held, err, func(held [][]slots.Held) (choice, error) {
			return m.chooseNewest(ctx, byHost(m.hosts.ofRank, held), cached, failed)
		})
		switch {
		case err != nil:
			return nil, err
		case next.Candidate == nil && next.WhyNone != "":
			return errors.Join(errors.New(next.WhyNone), damage), nil
		case next.Candidate == nil:
			return damage, nil
		}
		err = try(*next.Candidate)
		if !errors.Is(err, format.ErrCorrupt) {
			return nil, err
		}
		damage = errors.Join(damage, fmt.Errorf("step %d: %w", next.Candidate.ID.Step, err))
		if m.writer.Group.Rank == 0 {
			m.logger.Warn("a save to memory is damaged or out of reach; looking for other copies", "step", next.Candidate.ID.Step, "error", err)
		}
		if mustVerify {
			failed = append(failed, next.Candidate.ID)
		}
		mustVerify = true
	}
}

// listHost returns nothing but on the host's lowest rank.
func (m *Memory) listHost(ctx context.Context, mustVerify bool) (sound []slots.Held, _ error) {
	if rank := m.writer.Group.Rank; m.hosts.pick(m.hosts.ofRank[rank], 0) != rank {
		return nil, nil
	}
	all, err := m.folder.List(ctx)
	if err != nil {
		return nil, err
	}
	for _, held := range all {
		if !m.note.allows(held.ID) {
			continue
		}
		if mustVerify {
			err = m.folder.Slot(held.Slot).Verify(ctx, held.Receipt)
		}
		if err != nil && !errors.Is(err, format.ErrCorrupt) {
			return nil, err
		}
		// A damaged share still shows that training had diverged.
		if err == nil || held.Receipt.Health.Is(health.Diverged) {
			sound = append(sound, held)
		} else if held.ID.Opened < m.writer.Owner.Opened {
			_ = m.folder.Remove(ctx, held.Slot) // or it may fail the next restart's load in place too
		}
	}
	return sound, nil
}

func (m *Memory) chooseNewest(ctx context.Context, held [][]slots.Held, cached int64, failed []slots.ID) (choice, error) {
	root, owner := m.writer.Ledger, m.writer.Owner
	saves := slices.DeleteFunc(collect(held), func(f *found) bool {
		isBehindCache := cached > 0 && (f.id.Writer != owner.Writer || f.place.Next <= cached)
		return isBehindCache || slices.Contains(failed, f.id)
	})
	if len(saves) == 0 || root.IsFenced(ctx, owner) {
		return choice{}, nil
	}
	head, err := root.Slots.ReadHead(ctx, nil)
	if err != nil {
		return choice{}, err
	}
	candidates, whyNone := choose(saves, head)
	if len(candidates) == 0 {
		return choice{WhyNone: whyNone}, nil
	}
	return choice{Candidate: &candidates[0]}, nil
}
