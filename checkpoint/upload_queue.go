package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/tier"
)

// This file keeps the uploader's books: which saves wait, and what became of the others.

// An upload is one cached save on its way to the store.
type upload struct {
	transfer
	uploader *uploader
	pending  *Pending
	isDelta  bool

	// The uploader's lock guards the rest.
	isOver bool
	info   Info
	err    error // of the last try, until it lands
}

func (up *upload) number() int64 { return up.entry.Receipt.Number }

func (up *upload) awaitTry(ctx context.Context) error {
	return up.uploader.awaitTry(ctx, func() bool { return up.isOver })
}

func (up *upload) outcome() (Info, error) {
	up.uploader.mu.Lock()
	defer up.uploader.mu.Unlock()
	return up.info, up.err
}

// state is that of Pending. A failure no longer counts once the store has a newer save.
func (up *upload) state() (isOver bool, failure error) {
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
		if u.saver.group.WorldSize == 1 && u.stall != nil {
			u.dropReplaced()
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

// dropReplaced bounds a lone writer's queue in an outage. It spares what the try
// under way may be reading.
func (u *uploader) dropReplaced() {
	needed := tier.NeededByNewest(u.describeQueue(), u.saver.options.CacheSize)
	u.giveUp(u.errReplaced(), func(up *upload) bool {
		return !slices.Contains(needed, up.number()) && up.number() != u.inFlight
	})
}

func (u *uploader) errReplaced() error {
	if u.stall == nil {
		return errors.New("it was not uploaded, since another rank lacks it or a newer save took its place")
	}
	return fmt.Errorf("it was not uploaded, and a newer save took its place: %v", u.stall) //nolint:errorlint // the outcome is known
}

// giveUp ends the waiting saves that match with err. The lock is held.
func (u *uploader) giveUp(err error, match func(*upload) bool) {
	u.queue = slices.DeleteFunc(u.queue, func(up *upload) bool {
		if !match(up) {
			return false
		}
		up.isOver, up.err = true, up.pending.fail(err)
		u.lastGivenUp = up.err
		if isFinalFailure(err) {
			u.damaged = up.number()
			u.saver.store.logger().Warn("a checkpoint in the cache cannot be uploaded; the next save will be full", "error", up.err)
		}
		return true
	})
}

func (u *uploader) describeQueue() []tier.Waiting {
	queue := make([]tier.Waiting, len(u.queue))
	for i, up := range u.queue {
		queue[i] = tier.Waiting{Number: up.number(), Step: up.entry.Receipt.Status.Step, Stalled: up.err != nil}
		for _, a := range up.entry.Receipt.Ancestors {
			queue[i].Ancestors = append(queue[i].Ancestors, a.Number)
		}
	}
	return queue
}

// offer describes the queue for rank 0.
func (u *uploader) offer() []tier.Waiting {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.describeQueue()
}

// beginTry reports false, and the goroutine ends, if no save is waiting.
func (u *uploader) beginTry() (isNeeded bool) {
	u.update(func() {
		u.tries++
		u.inFlight = 0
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

// pick follows a plan, and returns the save to upload, if it is still waiting.
func (u *uploader) pick(plan tier.Upload) (picked *upload) {
	u.update(func() {
		u.giveUp(u.errReplaced(), func(up *upload) bool { return up.number() < plan.GiveUpBelow })
		if len(u.queue) > 0 && u.queue[0].number() == plan.Number {
			picked, u.inFlight = u.queue[0], plan.Number
		}
	})
	return picked
}

func (u *uploader) recordCommit(info Info) {
	u.update(func() {
		u.giveUp(u.errReplaced(), func(up *upload) bool { return up.number() < info.Number })
		if len(u.queue) > 0 && u.queue[0].number() == info.Number {
			up := u.queue[0]
			u.queue = slices.Delete(u.queue, 0, 1)
			up.isOver, up.info, up.err = true, info, nil
			up.pending.chain.add(info, up.entry.Receipt, up.isDelta)
		}
		u.behind = slices.DeleteFunc(u.behind, func(a acknowledgement) bool { return a.number <= info.Number })
		u.stall, u.damaged, u.stored = nil, 0, info.UUID
	})
}

// recordFailure stalls the uploads, and reports whether they will be tried again.
func (u *uploader) recordFailure(err error, isAborted bool) (willRetry bool) {
	willRetry = !isAborted && !errors.Is(err, ErrFenced)
	if errors.Is(err, ErrFenced) {
		u.saver.fenced.Store(true)
	}
	if willRetry {
		u.saver.store.logger().Warn("a checkpoint is in the cache, but its upload failed; trying again", "behind", u.lag().Saves, "error", err)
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
			up.err = up.pending.fail(cause)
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

func (u *uploader) newestStored() string {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.stored
}

func (u *uploader) lag() Lag {
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(u.behind) == 0 {
		return Lag{}
	}
	first, last := u.behind[0], u.behind[len(u.behind)-1]
	lag := Lag{Saves: len(u.behind), FirstStep: first.step, LastStep: last.step, Since: first.time, Err: u.stall}
	if lag.Err == nil && len(u.queue) == 0 {
		lag.Err = u.lastGivenUp
	}
	return lag
}

// errBehind returns an error if an acknowledged save above number is not in the store.
func (u *uploader) errBehind(number int64) error {
	u.mu.Lock()
	isBehind := len(u.behind) > 0 && u.behind[len(u.behind)-1].number > number
	u.mu.Unlock()
	lag := u.lag()
	if !isBehind || lag.Saves == 0 {
		return nil
	}
	return fmt.Errorf("the save of step %d is not in the store: %w", lag.LastStep, cmp.Or(lag.Err, errors.New("it is still uploading")))
}
