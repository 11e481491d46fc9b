package upload

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
	"github.com/ckpt/ckpt/internal/wait"
)

// This file keeps the uploader's books: which saves wait, and what became of the others.

// An upload is one cached save on its way to the store.
type upload struct {
	transfer
	uploader *uploader
	save     *commit.Save

	// The uploader's lock guards the rest.
	isOver  bool
	summary format.Summary
	err     error // of the last try, until it lands
}

func (up *upload) number() int64 { return up.entry.Receipt.Number }

// AwaitTry implements [tier.Upload].
func (up *upload) AwaitTry(ctx context.Context) error {
	return up.uploader.awaitTry(ctx, func() bool { return up.isOver })
}

// Outcome implements [tier.Upload].
func (up *upload) Outcome() (format.Summary, error) {
	up.uploader.mu.Lock()
	defer up.uploader.mu.Unlock()
	return up.summary, up.err
}

// State implements [tier.Upload].
func (up *upload) State() (isOver bool, failure error) {
	u := up.uploader
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(u.behind) == 0 || up.number() < u.behind[0].number {
		return up.isOver, nil
	}
	return up.isOver, up.err
}

// enqueue adds a save that is about to be acknowledged, and returns the numbers of
// those that the cache must keep.
func (u *uploader) enqueue(up *upload) (needed []int64) {
	u.update(func() {
		u.queue = append(u.queue, up)
		u.behind = append(u.behind, acknowledgement{up.number(), up.entry.Receipt.Status.Step, up.entry.Receipt.Time})
		if u.writer.Group.WorldSize == 1 && u.trouble() != nil {
			u.dropReplaced()
		}
		if up.save.IsLast {
			u.makeWayForNewest()
		}
		for _, queued := range u.queue {
			needed = append(needed, queued.number())
		}
		needed = append(append(needed, u.leftBehind...), u.damaged)
		u.hurryUp()
		if !u.isRunning {
			u.isRunning = true
			u.running.Go(u.run)
		}
	})
	return needed
}

// makeWayForNewest cuts the copy under way short, unless the newest save builds on it, or it
// should be nearly done by the time that the last upload took.
func (u *uploader) makeWayForNewest() {
	spent := time.Since(u.picked)
	isNearlyDone := u.lastTook/2 < spent && spent < 2*u.lastTook
	if u.inFlight != 0 && !isNearlyDone && !slices.Contains(neededByNewest(u.describeQueue(), 1), u.inFlight) {
		u.overtake(format.ErrOvertaken)
	}
}

// dropReplaced bounds a lone writer's queue in an outage. It spares what the try
// under way may be reading.
func (u *uploader) dropReplaced() {
	needed := neededByNewest(u.describeQueue(), u.kind.Size)
	u.giveUp(u.errReplaced(), func(up *upload) bool {
		return !slices.Contains(needed, up.number()) && up.number() != u.inFlight
	})
}

func (u *uploader) errReplaced() error {
	if u.trouble() == nil {
		return errors.New("it was not uploaded, since another rank lacks it or a newer save took its place")
	}
	return fmt.Errorf("it was not uploaded, and a newer save took its place: %v", u.trouble()) //nolint:errorlint // the outcome is known
}

// giveUp ends the waiting saves that match with err. The lock is held.
func (u *uploader) giveUp(err error, match func(*upload) bool) {
	u.queue = slices.DeleteFunc(u.queue, func(up *upload) bool {
		if !match(up) {
			return false
		}
		up.isOver, up.err = true, up.save.Fail(err)
		u.lastGivenUp = up.err
		if isFinalFailure(err) {
			u.damaged = up.number()
			u.logger.Warn("a checkpoint in the cache cannot be uploaded; the next save will be full", "error", up.err)
		}
		return true
	})
}

func (u *uploader) describeQueue() []waitingSave {
	queue := make([]waitingSave, len(u.queue))
	for i, up := range u.queue {
		receipt := up.entry.Receipt
		queue[i] = waitingSave{
			Number: receipt.Number, Step: receipt.Status.Step, Ancestors: receipt.AncestorNumbers(), Health: receipt.Health,
			Stalled: up.err != nil, Urgent: up.save.IsLast || u.job.Clock.IsStopping(),
		}
	}
	return queue
}

// offer describes the queue for rank 0.
func (u *uploader) offer() []waitingSave {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.describeQueue()
}

// beginTry reports false, and the goroutine ends, if no save is waiting.
func (u *uploader) beginTry(ctx context.Context) (isNeeded bool) {
	wait.Yield(ctx, "")
	u.update(func() {
		u.tries++
		u.inFlight, u.moved, u.retried, u.outage = 0, time.Now(), nil, nil
		u.isRunning = len(u.queue) > 0
		isNeeded = u.isRunning
		if !isNeeded {
			u.stall = nil
		}
		select {
		case <-u.hurry: // this is the try that was asked for
		default:
		}
	})
	return isNeeded
}

// pick follows a plan, and returns the save to upload, if it is still waiting. overtake cancels its copy.
func (u *uploader) pick(agreed plan, overtake context.CancelCauseFunc) (picked *upload) {
	u.update(func() {
		u.giveUp(u.errReplaced(), func(up *upload) bool { return up.number() < agreed.GiveUpBelow })
		if len(u.queue) > 0 && u.queue[0].number() == agreed.Number {
			picked, u.inFlight = u.queue[0], agreed.Number
			u.overtake, u.picked = overtake, time.Now()
		}
	})
	return picked
}

func (u *uploader) recordCommit(summary format.Summary) {
	u.writer.NoteCommit(summary.Number) // it may have been learned after an unknown outcome
	u.update(func() {
		u.giveUp(u.errReplaced(), func(up *upload) bool { return up.number() < summary.Number })
		if len(u.queue) > 0 && u.queue[0].number() == summary.Number {
			up := u.queue[0]
			u.queue = slices.Delete(u.queue, 0, 1)
			up.isOver, up.summary, up.err = true, summary, nil
			up.save.Committed(summary)
		}
		u.behind = slices.DeleteFunc(u.behind, func(a acknowledgement) bool { return a.number <= summary.Number })
		u.stall, u.damaged, u.stored = nil, 0, format.Ancestor{Number: summary.Number, UUID: summary.UUID}
	})
}

// recordFailure stalls the uploads, and reports whether they will be tried again.
func (u *uploader) recordFailure(err error, isAborted bool) (willRetry bool) {
	willRetry = !isAborted && !errors.Is(err, format.ErrFenced)
	u.writer.NoteFailure(err)
	if willRetry {
		u.logger.Warn("a checkpoint is in the cache, but its upload failed; trying again", "behind", u.Lag().Saves, "error", err)
	}
	u.update(func() {
		u.stall, u.lastFailed, u.inFlight = err, u.tries, 0
		if !willRetry {
			for _, up := range u.queue {
				u.leftBehind = append(u.leftBehind, up.number())
			}
			u.giveUp(err, func(*upload) bool { return true })
		}
		for _, up := range u.queue {
			cause := err
			if u.buildsOnWaiting(up) {
				cause = fmt.Errorf("the checkpoint that it builds on was not uploaded: %w", err)
			}
			// That also ends its chain, so that the next save can replace all of it.
			up.err = up.save.Fail(cause)
		}
	})
	return willRetry
}

func (u *uploader) buildsOnWaiting(up *upload) bool {
	return slices.ContainsFunc(up.entry.Receipt.Ancestors, func(a format.Ancestor) bool { return a.Number >= u.queue[0].number() })
}

func (u *uploader) waiting() []*upload {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.queue)
}

// withWaitingBases returns n and, as far as the saves that are waiting tell, all that it builds on.
func (u *uploader) withWaitingBases(n int64) []int64 {
	numbers := []int64{n}
	for _, save := range slices.Backward(u.offer()) {
		if slices.Contains(numbers, save.Number) {
			numbers = append(numbers, save.Ancestors...)
		}
	}
	return numbers
}

func (u *uploader) isIdle() bool { return len(u.waiting()) == 0 }

func (u *uploader) newestStored() format.Ancestor {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.stored
}

// Lag implements [tier.Tier].
func (u *uploader) Lag() tier.Lag {
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(u.behind) == 0 {
		return tier.Lag{}
	}
	first, last := u.behind[0], u.behind[len(u.behind)-1]
	lag := tier.Lag{Saves: len(u.behind), FirstStep: first.step, LastStep: last.step, Since: first.time, Err: u.trouble(), LastNumber: last.number}
	if lag.Err == nil && len(u.queue) == 0 {
		lag.Err = u.lastGivenUp
	}
	return lag
}
