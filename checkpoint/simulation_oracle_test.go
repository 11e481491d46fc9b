package checkpoint_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
)

// An oracle knows what callers were told and what the schedule did, and nothing of how
// the code under test works. It holds jobs to these rules:
//
//  1. A load gets the last acknowledged state or a later one, unless the schedule
//     destroyed the only copy, and then it is told so.
//  2. Nothing that a job saves after it was fenced is ever stored or loaded, and it
//     never fences its successor.
//  3. After a rollback, no load gets what that abandoned, and the first rule holds for
//     the rest. The same goes for a checkpoint that was removed.
//  4. A removal costs no newer save that a restart would have recovered.
//  5. The first rule is about healthy states, however many poisoned ones follow. No load gets
//     a poisoned state, unless a rollback has asked for it.
//  6. All that holds for saves to memory too, except that none counts as acknowledged. No load takes
//     one from before the removal of the newest checkpoint, and all ranks load the same step.
//  7. A copy of another run never buries an acknowledged save.
//  8. A checkpoint has format 3, which older releases refuse, if and only if it is poisoned.
type oracle struct {
	t    *testing.T
	log  *scheduler
	seen tally

	mu     sync.Mutex
	saves  map[int64]*simSave // by step
	caches map[int]string     // by job
	// Jobs up to lastBegun have begun to open, and those below firstAlive are fenced.
	lastBegun, firstAlive int
	retired               int
	// firstInRoot is the first job since the root was emptied.
	firstInRoot int
	isDamaged   bool
	// firstInMemory is the first job since the newest checkpoint was removed.
	firstInMemory int
}

type simSave struct {
	job       int
	missing   int // ranks that have not acknowledged it
	forbidden bool
	// acknowledged means by all ranks, before any other job began to open.
	acknowledged, stored bool
	// stranded means that a copy in the cache may be out of reach.
	stranded bool
	// isWanted means that a rollback has named it.
	isPoisoned, isWanted bool
	standing             standing
	// lineage is how the earlier saves stood when this one began.
	lineage standings
}

type standing int

const (
	live standing = iota
	// doubtful is what a rollback or removal of unknown outcome may have changed.
	doubtful
	abandoned
)

type standings map[int64]standing // by step

// A tally counts what happened in all schedules, to show that they reach it.
type tally map[string]int

const (
	resumed            = "resumed"
	resumedFromCache   = "resumed from a save not known to be uploaded"
	toldOfLoss         = "was told of a loss"
	savedWhileFenced   = "saved while fenced"
	rolledBack         = "was rolled back"
	undidRollback      = "had a rollback undone"
	fellBackFromPoison = "fell back past a poisoned save"
	lostItsNewest      = "had its newest checkpoint removed"
	storedPoison       = "left a poisoned checkpoint"
	refusedCopy        = "was not buried by a copy"
)

func newOracle(t *testing.T, log *scheduler, seen tally) *oracle {
	return &oracle{t: t, log: log, seen: seen, saves: map[int64]*simSave{}, caches: map[int]string{}}
}

func (o *oracle) lock() (unlock func()) {
	o.mu.Lock()
	return o.mu.Unlock
}

func (o *oracle) check(ok bool, format string, args ...any) {
	if !ok {
		o.log.logf("WRONG: "+format, args...)
		o.t.Errorf(format, args...)
	}
}

func (o *oracle) beginOpen(job int, cache string) {
	defer o.lock()()
	o.lastBegun, o.caches[job] = job, cache
	for _, save := range o.saves {
		save.stranded = save.stranded || o.caches[save.job] != cache
	}
}

func (o *oracle) beginFence(operator int) {
	defer o.lock()()
	o.lastBegun = operator
}

func (o *oracle) endOpen(job int) {
	defer o.lock()()
	o.firstAlive = job
}

// retire records that a job has broken the rule that all ranks make the same calls.
func (o *oracle) retire(job int) {
	defer o.lock()()
	o.retired = job
}

func (o *oracle) isFenced(job int) bool {
	defer o.lock()()
	return job < o.firstAlive || job == o.retired
}

func (o *oracle) wipeRoot(lastJob int) {
	defer o.lock()()
	o.firstAlive, o.firstInRoot, o.isDamaged = lastJob+1, lastJob+1, false
}

func (o *oracle) loseCache(cache string) {
	defer o.lock()()
	for _, save := range o.saves {
		save.stranded = save.stranded || o.caches[save.job] == cache
	}
}

func (o *oracle) giveUpMemory(operator int) {
	defer o.lock()()
	o.firstInMemory = operator
}

func (o *oracle) checkSource(info checkpoint.Info) {
	if info.Source == "memory" || info.Source == "peer" {
		o.seen["resumed from "+info.Source]++
		o.check(o.saves[info.Status.Step].job >= o.firstInMemory, "step %d was loaded from memory, which undoes a removal", info.Status.Step)
	}
}

func (o *oracle) damage() {
	defer o.lock()()
	o.isDamaged = true
}

func (o *oracle) beginSave(job int, step int64, worldSize int, isPoisoned bool) {
	defer o.lock()()
	if o.saves[step] == nil {
		o.saves[step] = &simSave{job: job, missing: worldSize, lineage: o.standings()}
	}
	o.saves[step].isPoisoned = o.saves[step].isPoisoned || isPoisoned
	// A save is not complete until its last rank has captured its state.
	if job < o.firstAlive {
		o.saves[step].forbidden = true
		o.seen[savedWhileFenced]++
	}
}

func (o *oracle) endSave(job int, step int64, info checkpoint.Info, err error) {
	defer o.lock()()
	save := o.saves[step]
	isSuperseded := job < o.lastBegun || job < o.firstInRoot
	o.check(isSuperseded || !errors.Is(err, checkpoint.ErrFenced), "job %d is fenced, although no later job has opened: %v", job, err)
	if err != nil {
		return
	}
	save.missing--
	save.acknowledged = save.acknowledged || save.missing == 0 && !isSuperseded
	// It is as much out of reach as the saves before it that it builds on.
	for _, other := range o.saves {
		save.stranded = save.stranded || len(info.Ancestors) > 0 && other.job == job && other.stranded && !other.stored
	}
	if !info.Uploading {
		o.store(step)
	}
}

func (o *oracle) store(step int64) {
	save := o.saves[step]
	o.check(!save.forbidden, "step %d was committed after its job was fenced", step)
	save.acknowledged, save.stored = true, true
}

func (o *oracle) acknowledgeStored(step int64) {
	defer o.lock()()
	o.store(step)
}

// acknowledgeFlush records that the store holds the job's last acknowledged save, or a later one.
func (o *oracle) acknowledgeFlush(job int) {
	defer o.lock()()
	for step, save := range o.saves {
		// A later one that is poisoned does not stand in for one that a cache has lost.
		isPassedOver := false
		for laterStep, later := range o.saves {
			isPassedOver = isPassedOver || save.stranded && laterStep > step && later.job == job && later.isPoisoned
		}
		save.stored = save.stored || save.job == job && save.acknowledged && !isPassedOver
	}
}

func (o *oracle) standings() standings {
	now := standings{}
	for step, save := range o.saves {
		now[step] = save.standing
	}
	return now
}

// An outcome is what the caller of a rollback or a removal was told.
type outcome int

const (
	unknown outcome = iota
	done
	refused
)

func (o *oracle) beginRollback(target int64) (end func(outcome)) {
	defer o.lock()()
	event, after := rolledBack, standings{}
	o.saves[target].isWanted = true
	if o.saves[target].standing == abandoned {
		event = undidRollback
	}
	for step := range o.saves {
		after[step] = o.saves[target].lineage[step]
		if step > target {
			after[step] = abandoned
		}
	}
	return o.beginChange(event, after)
}

// beginRemoval also gives up what was pruned already, which no load can fall back to.
func (o *oracle) beginRemoval(removed int64, listed []checkpoint.Info) (end func(outcome)) {
	defer o.lock()()
	for step, save := range o.saves {
		isListed := slices.ContainsFunc(listed, func(info checkpoint.Info) bool { return info.Status.Step == step })
		if !isListed && (step <= removed || save.stored || save.stranded) {
			save.stored, save.acknowledged = false, false
		}
	}
	return o.beginChange(lostItsNewest, standings{removed: abandoned})
}

// checkNewestRemoved is for a removal after which the store has no newer checkpoint.
func (o *oracle) checkNewestRemoved(removed int64) {
	defer o.lock()()
	for step, save := range o.saves {
		isWaiting := save.acknowledged && !save.stored && !save.stranded && save.standing == live && save.job >= o.firstInRoot
		o.check(step <= removed || !isWaiting || o.isDamaged, "step %d was removed while a cache held step %d", removed, step)
	}
}

func (o *oracle) beginChange(event string, after standings) (end func(outcome)) {
	before := o.standings()
	maps.DeleteFunc(after, func(step int64, s standing) bool { return before[step] == s })
	for step := range after {
		o.saves[step].standing = doubtful
	}
	return func(told outcome) {
		defer o.lock()()
		for step := range after {
			o.saves[step].standing = map[outcome]standing{unknown: doubtful, done: after[step], refused: before[step]}[told]
		}
		if told == done {
			o.seen[event]++
		}
	}
}

// A promise is the highest steps that were acknowledged, and known to be in the store.
type promise struct{ acknowledged, stored int64 }

func (o *oracle) promise() (p promise) {
	defer o.lock()()
	for step, save := range o.saves {
		if save.job < o.firstInRoot || save.standing != live || save.isPoisoned {
			continue
		}
		if save.acknowledged {
			p.acknowledged = max(p.acknowledged, step)
		}
		if save.stored {
			p.stored = max(p.stored, step)
		}
	}
	return p
}

// hasWorkToLose reports whether a restart is sure to recover a save.
func (o *oracle) hasWorkToLose() bool {
	defer o.lock()()
	for _, save := range o.saves {
		isKept := save.job >= o.firstInRoot && save.standing == live && !save.isPoisoned
		if isKept && save.acknowledged && (save.stored || !save.stranded) {
			return !o.isDamaged
		}
	}
	return false
}

func (o *oracle) checkCopyRefused(err error) {
	defer o.lock()()
	o.check(err != nil, "a copy of another run has buried acknowledged saves")
	o.seen[refusedCopy]++
}

// checkLoad reports whether all ranks got an answer that a job can go on from.
func (o *oracle) checkLoad(job int, p promise, infos []checkpoint.Info, errs []error) (canTrain bool) {
	defer o.lock()()
	if job < o.firstInRoot {
		return false
	}
	wasTold := slices.ContainsFunc(infos, func(info checkpoint.Info) bool { return len(info.Skipped) > 0 })
	canTrain = true
	for rank, err := range errs {
		switch {
		case err == nil || errors.Is(err, checkpoint.ErrNoCheckpoint):
			o.checkResumed(infos[rank].Status.Step, p, wasTold)
			o.checkSource(infos[rank])
			o.check(errs[0] != nil || infos[rank].UUID == infos[0].UUID, "ranks 0 and %d have loaded different saves", rank)
		case errors.Is(err, checkpoint.ErrCorrupt):
			o.check(o.isDamaged || p.acknowledged > 0 && o.saves[p.acknowledged].stranded, "damage was reported where there is none: %v", err)
		case errors.Is(err, checkpoint.ErrDiverged):
			o.checkResumed(0, p, true)
		default:
			canTrain = false
		}
	}
	return canTrain
}

func (o *oracle) checkResumed(step int64, p promise, wasTold bool) {
	if save := o.saves[step]; save != nil {
		o.check(!save.forbidden, "step %d was loaded, which its job saved after it was fenced", step)
		o.check(save.job >= o.firstInRoot, "step %d was loaded, which belongs to the root before it was emptied", step)
		o.check(save.standing != abandoned, "step %d was loaded, which a rollback had abandoned or an operator removed", step)
		o.check(!save.isPoisoned || save.isWanted, "step %d was loaded, which is poisoned", step)
		o.seen[resumed]++
		if next := o.saves[step+1]; next != nil && next.isPoisoned && next.stored {
			o.seen[fellBackFromPoison]++
		}
		if save.acknowledged && !save.stored {
			o.seen[resumedFromCache]++
		}
	}
	if step >= p.acknowledged {
		return
	}
	isDestroyed := o.isDamaged || step >= p.stored && o.saves[p.acknowledged].stranded
	o.check(isDestroyed, "step %d was acknowledged, and a load got step %d", p.acknowledged, step)
	o.check(wasTold, "step %d was acknowledged, and a load got step %d without being told", p.acknowledged, step)
	o.seen[toldOfLoss]++
}

// checkStore looks at every checkpoint that is left at the end.
func (o *oracle) checkStore(store fs.FS) {
	infos, err := checkpoint.Store{FS: store}.List(o.t.Context())
	require.NoError(o.t, err)
	for _, info := range infos {
		save := o.saves[info.Status.Step]
		if save == nil {
			continue // its manifest is damaged
		}
		o.check(!save.forbidden && save.job >= o.firstInRoot, "the store holds step %d, of a fenced job", info.Status.Step)
		if save.stored && !o.isDamaged {
			o.checkFormat(store, info.Number, save.isPoisoned)
			damage, err := checkpoint.Store{FS: store}.Verify(o.t.Context(), info.Number)
			o.check(err == nil && len(damage) == 0, "checkpoint %d does not load: %v %v", info.Number, damage, err)
		}
	}
}

func (o *oracle) checkFormat(store fs.FS, number int64, isPoisoned bool) {
	data, err := fs.ReadFile(o.t.Context(), store, fmt.Sprintf("ckpt-%08d/manifest.json", number))
	require.NoError(o.t, err)
	var manifest struct{ Version int }
	require.NoError(o.t, json.Unmarshal(data, &manifest))
	o.check((manifest.Version == 3) == isPoisoned, "checkpoint %d has format %d; poisoned: %v", number, manifest.Version, isPoisoned)
	if isPoisoned {
		o.seen[storedPoison]++
	}
}
