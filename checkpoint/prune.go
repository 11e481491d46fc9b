package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"syscall"
	"time"

	"github.com/google/uuid"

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
	p := &pruner{Store: s, policy: policy, dryRun: options.DryRun, verify: !options.SkipVerify, known: map[int64]Info{}}
	return p.run(ctx)
}

type pruner struct {
	Store
	policy         Policy
	dryRun, verify bool
	// known holds the checkpoints whose files have been seen. A Saver keeps it from
	// one prune to the next.
	known map[int64]Info

	highest  int64
	verified int64
	infos    []Info
	sealed   []int64
	// unsettled numbers could not be sealed for lack of room, and may yet commit.
	unsettled []int64
}

func (p *pruner) run(ctx context.Context) ([]Verdict, error) {
	if err := p.settleAll(ctx); err != nil {
		return nil, err
	}
	verdicts, err := p.plan(ctx)
	if err != nil || p.dryRun {
		return verdicts, err
	}
	// Newest first, so that no delta outlives its base.
	for i := len(verdicts) - 1; i >= 0; i-- {
		if len(verdicts[i].Reasons) > 0 {
			continue
		}
		pinned, err := p.delete(ctx, verdicts[i].Number)
		if err != nil {
			return nil, fmt.Errorf("delete checkpoint %d: %w", verdicts[i].Number, err)
		}
		if pinned {
			verdicts[i].Pinned, verdicts[i].Reasons = true, []string{"pinned"}
			keepAncestors(verdicts[:i+1])
		}
	}
	for _, n := range slices.Clone(p.unsettled) { // there may be room by now
		if found, _ := p.settle(ctx, n); found.sealed {
			p.sealed = append(p.sealed, n)
			p.unsettled = slices.DeleteFunc(p.unsettled, func(other int64) bool { return other == n })
		}
	}
	return verdicts, p.sweep(ctx)
}

// settleAll makes the fate of every number below the highest final, and only then
// reads it. So the plan cannot miss a checkpoint that needs an older one.
func (p *pruner) settleAll(ctx context.Context) error {
	v, err := p.survey(ctx)
	if err != nil {
		return err
	}
	p.highest = v.highest()
	numbers := slices.Compact(slices.Sorted(slices.Values(slices.Concat(v.claims, v.folders))))
	maps.DeleteFunc(p.known, func(n int64, _ Info) bool {
		_, listed := slices.BinarySearch(v.folders, n)
		return !listed
	})

	type outcome struct {
		info              Info
		sealed, unsettled bool
	}
	outcomes := make([]outcome, len(numbers))
	err = inParallel(ctx, parallelReads, len(numbers), func(ctx context.Context, i int) error {
		n, read := numbers[i], p.settle
		if info, ok := p.known[n]; ok {
			outcomes[i].info = info
			return nil
		}
		if n == p.highest || p.dryRun {
			read = p.look
		}
		found, err := read(ctx, n)
		if errors.Is(found.unreadable, ErrIncompatible) {
			return found.unreadable // there is no telling what it needs
		}
		if found.isCheckpoint() {
			outcomes[i].info = p.describe(n, found)
		}
		if outcomes[i].sealed, outcomes[i].unsettled = found.sealed, isFull(err); isFull(err) {
			return nil
		}
		return err
	})
	if err != nil {
		return err
	}
	marks, err := p.readMarks(ctx)
	for i, o := range outcomes {
		switch {
		case o.info.Number != 0:
			marks.apply(&o.info)
			p.infos = append(p.infos, o.info)
		case o.sealed:
			p.sealed = append(p.sealed, numbers[i])
		case o.unsettled:
			p.unsettled = append(p.unsettled, numbers[i])
		}
	}
	return err
}

func isFull(err error) bool { return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) }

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
		damage, err := p.Verify(ctx, v.Number)
		if err == nil && len(damage) == 0 {
			if p.infos[i].Problem = nil; !p.dryRun {
				err = p.FS.Remove(ctx, markFile(v.Number, damagedMark))
			}
		}
		if err != nil && !errors.Is(err, ErrNoCheckpoint) {
			return err
		}
	}
	return nil
}

// keepPossibleBases keeps what an unsettled number would build on.
func (p *pruner) keepPossibleBases(verdicts []Verdict) {
	for _, n := range p.unsettled {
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
	competing := Policy{Last: max(1, p.policy.Last), Best: p.policy.Best, BestBy: p.policy.BestBy, Maximize: p.policy.Maximize}.Plan(p.infos, time.Time{})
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
			problem = p.checkFiles(ctx, v.Number)
		}
		checked[v.Number], mustVerify = true, false
		switch {
		case problem == nil:
			p.known[v.Number] = v.Info
		case errors.Is(problem, ErrCorrupt) || errors.Is(problem, ErrNoCheckpoint):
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
	damage, err := p.Verify(ctx, n)
	if err != nil {
		return err
	}
	if len(damage) > 0 && !p.dryRun {
		p.markDamaged(ctx, n)
	}
	return errors.Join(damage...)
}

// delete makes a checkpoint vanish in one step before its data goes, so that a
// crash never looks like damage. It leaves one that has just been pinned.
func (p *pruner) delete(ctx context.Context, n int64) (pinned bool, err error) {
	doomed := markFile(n, doomedMarkPrefix+uuid.NewString())
	if err := fs.Touch(ctx, p.FS, doomed); err != nil && !isFull(err) {
		return false, err
	}
	if pinned, err = fs.Exists(ctx, p.FS, markFile(n, pinMark)); pinned || err != nil {
		return pinned, errors.Join(err, p.FS.Remove(ctx, doomed))
	}
	delete(p.known, n)
	p.infos = slices.DeleteFunc(p.infos, func(info Info) bool { return info.Number == n })
	if !p.hasRename() {
		if err := p.FS.Remove(ctx, path.Join(checkpointDir(n), manifestFile)); err != nil {
			return false, err
		}
	}
	return false, p.discard(ctx, checkpointDir(n))
}
