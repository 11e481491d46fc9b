package meeting

import (
	"context"
	"errors"
	"math/bits"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/grace"
	"github.com/ckpt/ckpt/internal/wait"
)

// This file says when the trainer waits after an iteration, and for how long.
//
// Ranks that cannot reach the store cannot meet. With a cache each then stops alone, at an
// iteration that the others are likely to pick too. If they pick different ones, a restart
// finds no save that all ranks have, and goes on from the one before.

// hearOfStop starts the grace period, unless that has begun.
func (a *agenda) hearOfStop() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.startGrace()
}

func (a *agenda) startGrace() {
	if a.heardOfStop.IsZero() {
		a.heardOfStop = time.Now()
		a.clock.SetDeadline(a.heardOfStop.Add(a.grace))
		a.wakeTrainer()
	}
}

func (a *agenda) hasHeardOfStop() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return !a.heardOfStop.IsZero()
}

// lacksStop reports whether a stop is wanted and not yet agreed.
func (a *agenda) lacksStop() bool { return !a.heardOfStop.IsZero() && a.stopAt == 0 }

// mustHold reports whether the trainer has to hear of a meeting before it passes its next iteration.
func (a *agenda) mustHold(it Iteration) bool {
	switch {
	case a.promised != 0 && a.passed+1 >= a.promised:
		return true
	case !a.lacksStop():
		return false
	case time.Since(a.heardOfStop) >= a.grace:
		return true
	}
	return a.hasCache && a.promised == 0 && (it.IsSaveDue || a.isRoundIteration())
}

// isRoundIteration is true at least every quarter of the grace period. The stride is a power of two,
// so ranks whose clocks and signals differ a little still come to the same iteration.
func (a *agenda) isRoundIteration() bool {
	mean := time.Since(a.began) / time.Duration(a.passed+1)
	stride := int64(1) << (bits.Len64(max(1, uint64(a.grace/4/(mean+1)))) - 1)
	return (a.passed+1)%stride == 0
}

// hold is called with the lock held, and frees it while it waits. isAlone means that the trainer
// should stop now, although no meeting has agreed on that.
func (a *agenda) hold(ctx context.Context, it Iteration) (isAlone bool, _ error) {
	for a.mustHold(it) {
		err := grace.ErrOver
		if !a.hasFailedThroughout() {
			a.mu.Unlock()
			err = a.awaitRelease(ctx, it)
			a.mu.Lock()
		}
		switch {
		case err == nil || !a.mustHold(it):
		case a.hasCache && !a.heardOfStop.IsZero() && ctx.Err() == nil:
			return true, nil
		default:
			return false, errors.Join(err, a.failure)
		}
	}
	return false, nil
}

// hasFailedThroughout reports whether meetings about a stop have failed for the whole grace period.
func (a *agenda) hasFailedThroughout() bool {
	return a.lacksStop() && a.failure != nil && time.Since(a.heardOfStop) >= max(a.grace, grace.Patience)
}

func (a *agenda) awaitRelease(ctx context.Context, it Iteration) (err error) {
	began := time.Now()
	bounded, end := a.clock.Bound(ctx)
	defer end(&err)
	a.mu.Lock()
	defer a.mu.Unlock()
	for err == nil && a.mustHold(it) {
		limited, cancel := bounded, func() {}
		if a.hasCache && a.lacksStop() {
			// That leaves half of the grace period to the save.
			limited, cancel = context.WithTimeout(bounded, max(a.grace/2-time.Since(a.heardOfStop), grace.Patience-time.Since(began)))
		}
		changed := a.changed
		a.mu.Unlock()
		err = wait.For(limited, changed)
		cancel()
		a.mu.Lock()
	}
	return err
}

// overlookFailureIfStopping keeps a failed meeting from ending a loop that can still make its last save.
func (a *agenda) overlookFailureIfStopping(isAlone bool) {
	canSave := isAlone || a.stopAt != 0 || a.hasCache && a.lacksStop()
	if canSave && !errors.Is(a.failure, ErrMissedStop) && !errors.Is(a.failure, format.ErrFenced) {
		a.failure = nil
	}
}
