package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/fs"
)

// PruneOptions configure [Store.Prune].
type PruneOptions struct {
	// DryRun only plans, and writes nothing.
	DryRun bool
	// SkipVerify trusts the newest checkpoint without reading it.
	SkipVerify bool
}

// Prune deletes the checkpoints that policy does not keep, and what failed saves
// left behind. Before it deletes any, it verifies the newest one that it counts on.
// It is safe beside a writer, readers and other prunes, and works on a full disk.
func (s Store) Prune(ctx context.Context, policy Policy, options PruneOptions) ([]Verdict, error) {
	if err := policy.Validate(); err != nil {
		return nil, err
	}
	ctx, end := s.begin(ctx)
	defer end()
	root, err := s.ledger().Identify(ctx)
	if err != nil {
		return nil, err
	}
	p := &pruner{store: s, ledger: root, policy: policy, dryRun: options.DryRun, verify: !options.SkipVerify, known: map[int64]Info{}}
	return p.prune(ctx)
}

// A pruner is one prune: take a census, plan, delete and sweep.
type pruner struct {
	store  Store
	ledger ledger.Ledger
	// highest is the number that a Saver has claimed, or 0.
	highest        int64
	policy         Policy
	dryRun, verify bool
	// known holds the checkpoints whose files have been seen. A Saver keeps it from
	// one prune to the next.
	known map[int64]Info

	census   *ledger.Census
	infos    []Info // of census.Checkpoints
	verified int64
}

func (p *pruner) prune(ctx context.Context) ([]Verdict, error) {
	if err := p.takeCensus(ctx); err != nil {
		return nil, err
	}
	verdicts, err := p.plan(ctx)
	if err != nil || p.dryRun {
		return verdicts, err
	}
	if err := p.deleteUnkept(ctx, verdicts); err != nil {
		return nil, err
	}
	err = p.census.Sweep(ctx)
	if fs.IsTransient(err) {
		return verdicts, err
	}
	return verdicts, errors.Join(err, collective.Sweep(ctx, p.ledger))
}

func (p *pruner) takeCensus(ctx context.Context) (err error) {
	found := map[int64]Info{}
	p.census, err = p.ledger.TakeCensus(ctx, ledger.CensusOptions{
		DryRun:  p.dryRun,
		Highest: p.highest,
		IsKnown: func(n int64) bool { return p.known[n].Number == n },
		Visit:   func(slot ledger.Slot) { found[slot.Number] = p.store.describeSlot(slot) },
	})
	if err != nil {
		return err
	}
	maps.DeleteFunc(p.known, func(n int64, _ Info) bool {
		_, present := slices.BinarySearch(p.census.Checkpoints, n)
		return !present
	})
	marks, err := p.ledger.ReadMarks(ctx)
	for _, n := range p.census.Checkpoints {
		info, ok := found[n]
		if !ok {
			info = p.known[n]
		}
		info.applyMarks(marks)
		p.infos = append(p.infos, info)
	}
	return err
}

// plan repeats until no checkpoint that the plan counts on turns out to be damaged.
func (p *pruner) plan(ctx context.Context) ([]Verdict, error) {
	if p.policy.keepsAll() {
		for _, info := range p.infos {
			if info.Problem == nil {
				p.known[info.Number] = info
			}
		}
		return p.policy.Plan(p.infos, time.Now()), nil
	}
	if err := p.recheckMarked(ctx); err != nil {
		return nil, err
	}
	checked := map[int64]bool{}
	for {
		verdicts := p.policy.Plan(p.infos, time.Now())
		p.keepPossibleBases(verdicts)
		foundDamage, err := p.checkKept(ctx, verdicts, checked)
		if err != nil || !foundDamage {
			return verdicts, err
		}
	}
}

// recheckMarked reads a checkpoint that is marked damaged once more before it can be
// deleted for that, since it may have been repaired.
func (p *pruner) recheckMarked(ctx context.Context) error {
	for i, v := range p.policy.Plan(p.infos, time.Now()) {
		if v.Problem == nil || v.UUID == "" || len(v.Reasons) > 0 && !p.verify {
			continue
		}
		damage, err := p.store.Verify(ctx, v.Number)
		if err == nil && len(damage) == 0 {
			p.infos[i].Problem = nil
			if !p.dryRun {
				err = p.ledger.MarkRepaired(ctx, v.Number)
			}
		}
		if err != nil && !errors.Is(err, ErrNoCheckpoint) {
			return err
		}
	}
	return nil
}

// keepPossibleBases keeps what an unsealed number would build on.
func (p *pruner) keepPossibleBases(verdicts []Verdict) {
	for _, n := range p.census.Unsealed {
		if i := slices.IndexFunc(verdicts, func(v Verdict) bool { return v.Number > n }); i > 0 && len(verdicts[i-1].Reasons) == 0 {
			verdicts[i-1].Reasons = []string{fmt.Sprint("base of unfinished ", n)}
			keepAncestors(verdicts[:i])
		}
	}
}

// checkKept looks for the files of the kept checkpoints, and records what it finds
// in p.infos. Those seen by an earlier prune are checked again only if they take a
// place that another could have.
func (p *pruner) checkKept(ctx context.Context, verdicts []Verdict, checked map[int64]bool) (foundDamage bool, err error) {
	competing := p.policy.competitiveRules().Plan(p.infos, time.Time{})
	mustVerify := p.verify && slices.ContainsFunc(verdicts, func(v Verdict) bool { return len(v.Reasons) == 0 })
	for i, v := range slices.Backward(verdicts) {
		if len(v.Reasons) == 0 || v.Problem != nil {
			continue
		}
		_, known := p.known[v.Number]
		var problem error
		switch {
		case mustVerify && p.verified != v.Number:
			p.verified = v.Number
			problem = p.verifyAndMark(ctx, v.Number)
		case !checked[v.Number] && (!known || len(competing[i].Reasons) > 0):
			problem = p.ledger.CheckNumberPresent(ctx, v.Number)
		}
		checked[v.Number], mustVerify = true, false
		switch {
		case problem == nil:
			p.known[v.Number] = v.Info
		case errors.Is(problem, ErrCorrupt) || errors.Is(problem, ErrNoCheckpoint):
			if errors.Is(problem, ErrCorrupt) {
				p.store.logger().Warn("a damaged checkpoint counts toward no keep rule", "number", v.Number, "error", problem)
			}
			delete(p.known, v.Number)
			p.infos[i].Problem = problem
			return true, nil
		default:
			return false, problem
		}
	}
	return false, nil
}

func (p *pruner) verifyAndMark(ctx context.Context, n int64) error {
	damage, err := p.store.Verify(ctx, n)
	if err != nil {
		return err
	}
	if len(damage) > 0 && !p.dryRun {
		p.store.markDamaged(ctx, p.ledger, n)
	}
	return errors.Join(damage...)
}

// deleteUnkept goes newest first, so that no delta outlives its base.
func (p *pruner) deleteUnkept(ctx context.Context, verdicts []Verdict) error {
	for i := range slices.Backward(verdicts) {
		v := &verdicts[i]
		if len(v.Reasons) > 0 {
			continue
		}
		delete(p.known, v.Number)
		pinned, err := p.census.Delete(ctx, v.Number)
		if err != nil {
			return fmt.Errorf("delete checkpoint %d: %w", v.Number, err)
		}
		if pinned {
			v.Pinned, v.Reasons = true, []string{"pinned"}
			keepAncestors(verdicts[:i+1])
		}
	}
	return nil
}
