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
	// SkipVerify trusts the newest and the best checkpoint without reading them.
	SkipVerify bool
}

// Prune deletes the checkpoints that policy does not keep, and what failed saves
// left behind. Before it deletes any, it verifies the newest and the best that it
// counts on. It is safe beside a writer, readers and other prunes, and works on a
// full disk.
func (s Store) Prune(ctx context.Context, policy Policy, options PruneOptions) ([]Verdict, error) {
	if err := policy.Validate(); err != nil {
		return nil, err
	}
	ctx, end := s.begin(ctx)
	defer end()
	root, err := s.ledger().Tree.Identify(ctx)
	if err != nil {
		return nil, err
	}
	p := &pruner{store: s, ledger: ledger.New(root, nil), policy: policy, dryRun: options.DryRun, verify: !options.SkipVerify, known: map[int64]Info{}}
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
	// known holds the checkpoints whose manifests have been read. A Saver keeps it from
	// one prune to the next.
	known map[int64]Info

	census *ledger.Census
	infos  []Info // of census.Checkpoints
	// annotations are those in infos, or zero if they have no say in the plan.
	annotations appliedAnnotations
	verified    []int64
	deleted     []Info
}

func (p *pruner) prune(ctx context.Context) (verdicts []Verdict, err error) {
	defer p.emitEvent(time.Now(), &err)
	if err := p.takeCensus(ctx); err != nil {
		return nil, err
	}
	verdicts, err = p.plan(ctx)
	if err != nil || p.dryRun {
		return verdicts, err
	}
	if err := p.deleteUnkept(ctx, verdicts); err != nil {
		return nil, err
	}
	return verdicts, sweep(ctx, p.ledger, p.census)
}

func sweep(ctx context.Context, root ledger.Ledger, census *ledger.Census) error {
	err := census.Sweep(ctx)
	if fs.IsTransient(err) {
		return err
	}
	return errors.Join(err, collective.Sweep(ctx, root))
}

func (p *pruner) emitEvent(began time.Time, err *error) {
	if p.dryRun {
		return
	}
	event := newEvent(EventPrune, began, Info{}, *err)
	for _, info := range slices.Backward(p.deleted) {
		event.Deleted = append(event.Deleted, info.Number)
		event.StoredBytes += info.StoredBytes
	}
	p.store.emit(event)
}

func (p *pruner) takeCensus(ctx context.Context) (err error) {
	found := map[int64]Info{}
	p.census, err = ledger.TakeCensus(ctx, p.ledger, ledger.CensusOptions{
		DryRun:  p.dryRun,
		Highest: p.highest,
		Known:   func(n int64) ([]int64, bool) { return p.known[n].Ancestors, p.known[n].Number == n },
		Visit:   func(slot ledger.Slot) { found[slot.Number] = p.store.describeSlot(slot) },
	})
	if err != nil {
		return err
	}
	maps.DeleteFunc(p.known, func(n int64, _ Info) bool {
		_, present := slices.BinarySearch(p.census.Checkpoints, n)
		return !present
	})
	marks, err := p.ledger.Marks.Read(ctx)
	if err != nil {
		return err
	}
	for _, n := range p.census.Checkpoints {
		info, ok := found[n]
		if !ok {
			info = p.known[n]
		}
		if info.Problem == nil {
			p.known[n] = info
		}
		info.applyMarks(marks)
		info.Abandoned = p.census.Rollbacks.Abandons(n)
		p.infos = append(p.infos, info)
	}
	isUnscanned := func(info Info) bool { return !info.Health.Scanned }
	if p.policy.Best > 0 || !p.isWriters() || slices.ContainsFunc(p.infos, isUnscanned) {
		p.annotations, err = p.store.applyAnnotations(ctx, p.ledger, p.infos)
	}
	if p.policy.Best == 0 {
		p.annotations = appliedAnnotations{}
	}
	return err
}

// isWriters reports whether the prune follows a save.
func (p *pruner) isWriters() bool { return p.highest > 0 }

// plan repeats until no checkpoint that the plan counts on turns out to be damaged.
func (p *pruner) plan(ctx context.Context) ([]Verdict, error) {
	if p.policy.keepsAll() {
		return p.policy.Plan(p.infos, time.Now()), nil
	}
	p.warnOfUnknownMetric()
	if err := p.recheckMarked(ctx); err != nil {
		return nil, err
	}
	checked := map[int64]bool{}
	for {
		verdicts := p.policy.Plan(p.infos, time.Now())
		p.keepPossibleBases(verdicts)
		p.keepPossiblyBest(verdicts)
		foundDamage, err := p.checkKept(ctx, verdicts, checked)
		if err != nil || !foundDamage {
			return verdicts, err
		}
	}
}

// warnOfUnknownMetric explains why a root grows: all checkpoints stay while none has the
// metric that ranks them.
func (p *pruner) warnOfUnknownMetric() {
	hasMetric := func(info Info) bool {
		_, isMeasured := info.Status.Metrics[p.policy.BestBy]
		return isMeasured && info.canResume()
	}
	if p.policy.Best > 0 && len(p.infos) > p.policy.Unscored && !slices.ContainsFunc(p.infos, hasMetric) {
		p.store.logger().Warn("no checkpoint has the metric to keep the best by, so no sound one is pruned", "metric", p.policy.BestBy)
	}
}

// recheckMarked reads a checkpoint that is marked damaged once more before it can be
// deleted for that, since it may have been repaired.
func (p *pruner) recheckMarked(ctx context.Context) error {
	for i, v := range p.policy.Plan(p.infos, time.Now()) {
		if v.Problem == nil || v.UUID == "" || v.Abandoned || len(v.Reasons) > 0 && !p.verify {
			continue
		}
		_, damage, err := p.store.readAllBytes(ctx, v.Number)
		if err == nil && len(damage) == 0 {
			p.infos[i].Problem = nil
			if !p.dryRun {
				err = p.ledger.Marks.SetRepaired(ctx, v.Number)
			}
		}
		if err != nil && !errors.Is(err, ErrNoCheckpoint) {
			return err
		}
	}
	return nil
}

// keepPossibleBases keeps what an unsealed number would build on, and what a checkpoint
// needs once its unreadable manifest has been put back.
func (p *pruner) keepPossibleBases(verdicts []Verdict) {
	for _, n := range p.census.Unsealed {
		p.keepPredecessor(verdicts, n, fmt.Sprint("base of unfinished ", n))
	}
	for _, v := range verdicts {
		if v.hasUnreadableManifest() {
			p.keepPredecessor(verdicts, v.Number, fmt.Sprint("possible base of ", v.Number))
		}
	}
}

// keepPredecessor keeps the checkpoint that n follows, with its ancestors. That covers all
// that n can read from: a save takes only from the newest checkpoint and from what that
// one reads, so this holds even if some in between have been pruned.
func (p *pruner) keepPredecessor(verdicts []Verdict, n int64, reason string) {
	rollbacks := p.census.Rollbacks.Below(n)
	for i, v := range slices.Backward(verdicts) {
		if v.Number < n && !rollbacks.Abandons(v.Number) {
			verdicts[i].keepIf(len(v.Reasons) == 0, reason)
			keepAncestors(verdicts[:i+1])
			return
		}
	}
}

// keepPossiblyBest keeps the checkpoints whose score may have been in a damaged annotation.
func (p *pruner) keepPossiblyBest(verdicts []Verdict) {
	for i, v := range verdicts {
		if len(v.Reasons) == 0 && !v.Abandoned && slices.Contains(p.annotations.incomplete, v.Number) {
			verdicts[i].Reasons = []string{"damaged annotation"}
			keepAncestors(verdicts[:i+1])
		}
	}
}

// checkKept looks for the files of the kept checkpoints, and records what it finds
// in p.infos. A writer checks only those that take a place that another could have.
func (p *pruner) checkKept(ctx context.Context, verdicts []Verdict, checked map[int64]bool) (foundDamage bool, err error) {
	competing := p.policy.competitiveRules().Plan(p.infos, time.Time{})
	mustVerify := p.verify && slices.ContainsFunc(verdicts, func(v Verdict) bool { return len(v.Reasons) == 0 })
	best, isNewest := bestOf(p.infos, p.policy.BestBy, p.policy.Maximize), true
	for i, v := range slices.Backward(verdicts) {
		if len(v.Reasons) == 0 || v.Problem != nil || v.Abandoned {
			continue
		}
		var problem error
		switch {
		case mustVerify && (isNewest || v.Number == best) && !slices.Contains(p.verified, v.Number):
			p.verified = append(p.verified, v.Number)
			problem = p.verifyAndMark(ctx, v.Number)
		case !checked[v.Number] && (!p.isWriters() || len(competing[i].Reasons) > 0):
			problem = p.ledger.Objects.CheckNumberPresent(ctx, v.Number)
		}
		checked[v.Number], isNewest = true, isNewest && !v.canResume()
		switch {
		case problem == nil:
		case errors.Is(problem, ErrCorrupt) || errors.Is(problem, ErrNoCheckpoint):
			if errors.Is(problem, ErrCorrupt) {
				p.store.logger().Warn("a damaged checkpoint counts toward no keep rule", "number", v.Number, "error", problem)
			}
			return true, p.recordProblem(ctx, &p.infos[i], problem)
		default:
			return false, problem
		}
	}
	return false, nil
}

// recordProblem reads the manifest again, since info may date from before that was lost.
func (p *pruner) recordProblem(ctx context.Context, info *Info, problem error) error {
	delete(p.known, info.Number)
	info.Problem = problem
	slot, err := p.ledger.Slots.Read(ctx, info.Number)
	if slot.Unreadable != nil {
		info.UUID = ""
	}
	return err
}

func (p *pruner) verifyAndMark(ctx context.Context, n int64) error {
	_, damage, err := p.store.readAllBytes(ctx, n)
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
		reprieve, err := p.delete(ctx, v.Info)
		if err != nil {
			return err
		}
		if reprieve != "" {
			v.Pinned, v.Reasons = reprieve == ledger.Pinned, []string{string(reprieve)}
			keepAncestors(verdicts[:i+1])
		}
	}
	return nil
}

func (p *pruner) delete(ctx context.Context, info Info) (ledger.Reprieve, error) {
	delete(p.known, info.Number)
	reprieve, err := p.census.Delete(ctx, info.reference(), p.annotations.index)
	if err != nil {
		return "", fmt.Errorf("delete checkpoint %d: %w", info.Number, err)
	}
	if reprieve == "" {
		p.deleted = append(p.deleted, info)
	}
	return reprieve, nil
}
