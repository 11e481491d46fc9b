package meeting

import (
	"context"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/internal/wait"
)

// This file is the goroutine that attends the meetings. agenda.go is what it shares with the trainer.

// A flag calls a meeting.
type flag struct {
	At int64
	// Stop starts the grace period of the ranks that got no signal.
	Stop bool
	// Left means instead that a rank has left the loop, so no meeting can be held.
	Left bool
}

// A proposal is one rank's promise and wishes, or what all ranks' come to.
type proposal struct {
	At         int64
	Stop, Save bool
}

func joinProposals(proposals []proposal) (joined proposal) {
	for _, p := range proposals {
		joined = proposal{At: max(joined.At, p.At), Stop: joined.Stop || p.Stop, Save: joined.Save || p.Save}
	}
	return joined
}

// A Run attends the meetings of one run of a loop. A lone process holds none.
type Run struct {
	group   collective.Group
	options Options
	lane    *collective.Lane
	agenda  *agenda

	hurried chan struct{}      // this rank wants a meeting
	lookNow chan chan struct{} // the trainer asks for a look, and hears when it is done
	leaving chan struct{}
	cancel  context.CancelFunc
	ended   chan struct{}
}

func (r *Run) attend(ctx context.Context) {
	defer close(r.ended)
	if r.group.WorldSize == 1 {
		return
	}
	ctx, end := wait.WithLinger(ctx)
	defer end()
	// The ranks take turns, so that the store sees an even load.
	pause := r.agenda.interval - r.shareOf(r.agenda.interval)
	for {
		looked, reason := r.awaitReasonToLook(ctx, pause)
		isLeaving := reason == trainerLeaves
		if ctx.Err() != nil {
			return
		}
		f, isRaised, err := r.lookForFlag(ctx, isLeaving)
		if f.Left || isLeaving && err != nil {
			return
		}
		if !isRaised {
			close(looked)
			pause = r.agenda.interval
			if reason == slowIterationEnded {
				// A rank that ends the iteration a moment later may yet raise a flag for it.
				// That rank cannot start the next until it has this one's promise.
				pause /= 8
			}
			continue
		}
		if f.Stop {
			r.agenda.hearOfStop()
		}
		mine := r.agenda.promise(f.At, r.options.IsSignalled())
		close(looked)
		agreed, err := collective.Meet(ctx, r.lane, mine, joinProposals, r.agenda.recordDoubt)
		r.agenda.recordOutcome(agreed, err)
		switch {
		case err == nil:
			pause = r.shareOf(r.agenda.interval)
		case r.options.IsSignalled():
			pause = r.agenda.interval / 8 // it calls for the stop again, until the grace period ends
		default:
			pause = 0 // this rank may be behind
		}
	}
}

func (r *Run) shareOf(d time.Duration) time.Duration {
	return d / time.Duration(r.group.WorldSize) * time.Duration(r.group.Rank)
}

type reasonToLook int

const (
	pauseEnded reasonToLook = iota
	slowIterationEnded
	meetingWanted
	trainerLeaves
)

// awaitReasonToLook returns a channel to close after the look.
func (r *Run) awaitReasonToLook(ctx context.Context, pause time.Duration) (looked chan struct{}, reason reasonToLook) {
	wait.Yield(ctx, "")
	looked = make(chan struct{})
	// Reasons that have piled up are taken in a fixed order.
	switch {
	case len(r.lookNow) > 0:
		looked, reason = <-r.lookNow, slowIterationEnded
	case wait.IsClosed(r.leaving):
		reason = trainerLeaves
	case len(r.hurried) > 0:
		<-r.hurried
		reason = meetingWanted
	default:
		select {
		case <-time.After(pause):
		case looked = <-r.lookNow:
			reason = slowIterationEnded
		case <-r.hurried:
			reason = meetingWanted
		case <-r.leaving:
			reason = trainerLeaves
		case <-ctx.Done():
		}
	}
	var delay time.Duration
	if reason == meetingWanted || reason == trainerLeaves {
		// All ranks may have the same reason at once. Most should find the flag raised.
		delay = r.shareOf(min(r.agenda.interval/8, time.Duration(r.group.WorldSize)*time.Millisecond))
	}
	_ = wait.Sleep(ctx, delay) // the caller looks at ctx
	return looked, reason
}

// lookForFlag raises the flag itself if this rank has a reason to.
func (r *Run) lookForFlag(ctx context.Context, isLeaving bool) (f flag, isRaised bool, err error) {
	isRaised, err = r.lane.PollFlag(ctx, &f)
	at, isWanted := r.agenda.wantedMeeting(r.options.IsSignalled())
	if !isRaised && err == nil && (isWanted || isLeaving) {
		f = flag{At: at, Stop: r.options.IsSignalled(), Left: isLeaving}
		err = r.lane.RaiseFlag(ctx, &f)
		isRaised = err == nil
	}
	switch {
	case err == nil || ctx.Err() != nil:
	case isWanted:
		r.agenda.recordFailure(err)
	default:
		r.group.Logger.Warn("could not look for the other ranks' signals; training goes on", "error", err)
	}
	return f, isRaised, err
}

// Stop starts the grace period and calls for a stop. IsSignalled must be true by now.
func (r *Run) Stop() {
	r.agenda.hearOfStop()
	r.hurry()
}

// hurry calls a meeting without waiting for the next look.
func (r *Run) hurry() {
	select {
	case r.hurried <- struct{}{}:
	default:
	}
}

// lookWithin looks for a flag now, and waits only so long for the answer.
func (r *Run) lookWithin(ctx context.Context, limit time.Duration) {
	looked := make(chan struct{})
	select {
	case r.lookNow <- looked:
	default:
		return // the last look is still to come
	}
	select {
	case <-looked:
	case <-r.ended: // no look will come
	case <-time.After(limit):
	}
	wait.Yield(ctx, "")
}

// leave tells the other ranks that this one attends no more meetings.
// A panic in the last save makes the trainer leave twice.
func (r *Run) leave() {
	if !wait.IsClosed(r.leaving) {
		close(r.leaving)
	}
}

// End stops attending. After a break no last save has shown that the other ranks are as
// far as this one, and they must not be left waiting for it at a meeting.
//
// After a failure the grace period goes on, so that it also bounds the Saver's Close.
func (r *Run) End(isBreak, hasFailed bool) {
	if isBreak {
		r.leave()
		select {
		case <-r.ended:
		case <-time.After(r.options.Grace):
		}
	}
	r.cancel()
	<-r.ended
	if !hasFailed && r.agenda.hasHeardOfStop() {
		r.agenda.clock.SetDeadline(time.Time{})
	}
}
