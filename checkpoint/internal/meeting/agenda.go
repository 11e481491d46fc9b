package meeting

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/grace"
)

// ErrMissedStop means that this rank can no longer stop where the others have.
var ErrMissedStop = errors.New("the other ranks stopped at a step that this rank passed in an outage")

// An agenda is what the trainer and the goroutine that attends its meetings know of each other. It does no I/O.
type agenda struct {
	// interval is the time between two looks for a flag.
	interval time.Duration
	// isTimeToSave is called only on the trainer's goroutine.
	isTimeToSave func() bool
	// These are as in Options.
	grace    time.Duration
	clock    *grace.Clock
	hasCache bool
	began    time.Time

	mu sync.Mutex
	// changed is closed and replaced when the trainer may have to wait no longer.
	changed chan struct{}
	// passed is the last iteration that the trainer has gone on from.
	passed    int64
	passedAt  time.Time
	wantsSave bool
	// lead is how many iterations ahead a meeting is called, or 0 if that is not measured yet.
	lead int64
	// timed iterations have taken timedFor, since lead was last set.
	timed    int64
	timedFor time.Duration
	// stepsToSave is how many steps after passed the next save by the step is due.
	stepsToSave int64

	// heardOfStop is when this rank learned that one wants to stop, or zero.
	heardOfStop time.Time
	// stopAt is the earliest iteration that the ranks have agreed to stop at, or 0.
	stopAt int64
	// wantsSoonerStop means that iterations have slowed down since.
	wantsSoonerStop bool
	// isStopFinal means that a sooner one has been asked for already, or cannot be had.
	isStopFinal bool
	// flagged is the iteration that the last flag named.
	flagged int64

	// The trainer does not pass iteration promised until it is released, which sets that to 0.
	promised int64
	// inDoubt means that it was released without the outcome. savedInDoubt holds the
	// iterations after which it has saved since.
	inDoubt      bool
	savedInDoubt []int64

	// The trainer has yet to hear of these.
	upcoming    []proposal
	missedSaves int64
	failure     error
}

// isSlow reports whether an iteration is so long that all ranks look for a flag after it.
func (a *agenda) isSlow(iteration time.Duration) bool { return iteration >= 2*a.interval }

// timeIteration returns how long the iteration that has just ended took, without saves.
func (a *agenda) timeIteration(lastSave time.Time) time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	took := min(time.Since(a.passedAt), time.Since(lastSave))
	a.timed++
	a.timedFor += took
	if a.timedFor < a.interval {
		return took
	}
	// The iteration under way counts for nothing, since it may be about to end.
	a.lead = 1
	if mean := a.timedFor / time.Duration(a.timed); !a.isSlow(mean) {
		a.lead += 1 + int64(a.interval*5/4/(mean+1))
	}
	a.timed, a.timedFor = 0, 0
	return took
}

// pass waits until the trainer may go on from its next iteration.
func (a *agenda) pass(ctx context.Context, it Iteration) (next Outcome, isMeetingWanted bool, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	isAlone, err := a.hold(ctx, it)
	if err != nil {
		return next, false, err
	}
	a.overlookFailureIfStopping(isAlone)
	next.Stop = isAlone
	a.passed++
	a.passedAt, a.stepsToSave = time.Now(), it.StepsToSave

	isNow := func(p proposal) bool { return p.At == a.passed }
	for _, p := range a.upcoming {
		if isNow(p) {
			next.Stop, next.Save = next.Stop || p.Stop, next.Save || p.Save
		}
	}
	a.upcoming = slices.DeleteFunc(a.upcoming, isNow)
	next.MissedSaves, next.Failure = a.missedSaves, a.failure
	a.missedSaves, a.failure = 0, nil

	saves := it.IsSaveDue || next.Save
	if saves && a.inDoubt {
		a.savedInDoubt = append(a.savedInDoubt, a.passed)
	}
	wantsSave := !saves && next.Failure == nil && a.isTimeToSave()
	isMeetingWanted = wantsSave && !a.wantsSave
	a.wantsSave = wantsSave
	return next, isMeetingWanted, nil
}

// noteSlowdown reports whether to meet again, because the agreed stop is too far off
// if every iteration takes as long as the last. At the pace that the flag assumed it never is.
func (a *agenda) noteSlowdown(took time.Duration) (isMeetingWanted bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	avoidable := a.stopAt - (a.passed + 1)
	if a.isStopFinal || avoidable <= int64(2*a.interval/(took+1)) {
		return false
	}
	a.wantsSoonerStop, a.isStopFinal = true, true
	return true
}

// wantedMeeting reports whether this rank has a reason to call a meeting, and for when.
func (a *agenda) wantedMeeting(isSignalled bool) (at int64, isWanted bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.stopAt != 0 {
		return a.passed + 1, a.wantsSoonerStop
	}
	// The first iterations may not be typical, so they are not extrapolated.
	lead := cmp.Or(a.lead, a.timed+1)
	// The lead allows no time for saves, and several could use up the grace period.
	return a.passed + min(lead, a.stepsToSave), isSignalled || a.failure == nil && a.lacksSave()
}

func (a *agenda) lacksSave() bool { return a.wantsSave && len(a.upcoming) == 0 }

// promise holds the trainer at the flag's iteration, or at its next if that is later.
func (a *agenda) promise(at int64, isSignalled bool) proposal {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.promised = max(at, a.passed+1)
	a.wakeTrainer()
	a.flagged, a.wantsSoonerStop = at, false
	return proposal{At: a.promised, Stop: isSignalled || a.stopAt != 0, Save: a.lacksSave()}
}

// recordDoubt lets the trainer go on, although the others may have reached a decision.
func (a *agenda) recordDoubt(err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.fail(err)
	a.release()
	a.inDoubt = true
}

func (a *agenda) recordOutcome(agreed proposal, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case err != nil && a.inDoubt: // the trainer has heard of it
	case err != nil:
		a.fail(err)
	case agreed.At > a.passed:
		a.upcoming = append(a.upcoming, agreed)
	case agreed.Stop:
		a.failure = ErrMissedStop
	case agreed.Save && !slices.Contains(a.savedInDoubt, agreed.At):
		a.missedSaves++
	}
	if err == nil && agreed.Stop {
		a.startGrace()
		a.stopAt = min(agreed.At, cmp.Or(a.stopAt, agreed.At))
		// A decision is later than its flag only if some rank had already passed the flagged
		// iteration, and promised its next. No further meeting could agree on an earlier stop.
		a.isStopFinal = a.isStopFinal || agreed.At > a.flagged
	}
	a.release()
	a.inDoubt, a.savedInDoubt = false, nil
}

// recordFailure is for a meeting that this rank could not call.
func (a *agenda) recordFailure(err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.fail(err)
}

// fail tells the trainer of a failed meeting, unless a stop is agreed: that still stands.
func (a *agenda) fail(err error) {
	if a.stopAt == 0 {
		a.failure = err
	}
	a.wantsSave = false
}

func (a *agenda) release() {
	a.promised = 0
	a.wakeTrainer()
}

func (a *agenda) wakeTrainer() {
	close(a.changed)
	a.changed = make(chan struct{})
}
