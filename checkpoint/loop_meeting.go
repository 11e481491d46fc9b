package checkpoint

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/internal/wait"
)

// A Loop's ranks must act on a signal or a clock at the same iteration. A rank that
// stopped at any other could wait in the store for a peer that is waiting for it in the
// trainer's own all-reduce. So they agree on that iteration in the background:
//
//  1. The rank that wants to stop or save raises a flag. That names an iteration so far
//     ahead that all ranks should have seen the flag by then.
//  2. Each rank that sees it promises not to pass that iteration, or its own next if that
//     is later, before it knows the decision.
//  3. The decision is the latest of the promises.
//
// This file is the goroutine that does that. loop_agenda.go is what it shares with the trainer.

// A meetingFlag calls a meeting.
type meetingFlag struct {
	At int64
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

// meetings attends the meetings of one run of a Loop.
type meetings struct {
	saver     *Saver
	lane      *collective.Lane
	agenda    *agenda
	signalled *atomic.Bool
	grace     time.Duration

	hurried chan struct{}      // this rank wants a meeting
	lookNow chan chan struct{} // the trainer asks for a look, and hears when it is done
	leaving chan struct{}
	cancel  context.CancelFunc
	ended   chan struct{}
}

func (l *Loop) startMeetings() *meetings {
	s := l.saver
	interval := min(l.options.Grace/8, cmp.Or(l.options.Every/4, time.Hour))
	ctx, cancel := context.WithCancel(l.ctx)
	m := &meetings{
		saver: s, lane: s.group.NewLane(s.owner, "meetings"), agenda: newAgenda(max(interval, time.Millisecond), l.stepsToSave()),
		signalled: &l.signalled, grace: l.options.Grace,
		hurried: make(chan struct{}, 1), lookNow: make(chan chan struct{}, 1), leaving: make(chan struct{}),
		cancel: cancel, ended: make(chan struct{}),
	}
	// Ranks may end a run at different meetings, so each run starts from a number of its own.
	m.lane.SkipTo(s.runs << 32)
	go m.run(ctx)
	return m
}

func (m *meetings) run(ctx context.Context) {
	defer close(m.ended)
	ctx, end := m.saver.store.begin(ctx)
	defer end()
	// The ranks take turns, so that the store sees an even load.
	pause := m.agenda.interval - m.shareOf(m.agenda.interval)
	for {
		looked, reason := m.awaitReasonToLook(ctx, pause)
		isLeaving := reason == trainerLeaves
		if ctx.Err() != nil {
			return
		}
		f, isRaised, err := m.lookForFlag(ctx, isLeaving)
		if f.Left || isLeaving && err != nil {
			return
		}
		if !isRaised {
			close(looked)
			pause = m.agenda.interval
			if reason == slowIterationEnded {
				// A rank that ends the iteration a moment later may yet raise a flag for it.
				// That rank cannot start the next until it has this one's promise.
				pause /= 8
			}
			continue
		}
		mine := m.agenda.promise(f.At, m.signalled.Load())
		close(looked)
		agreed, err := collective.Meet(ctx, m.lane, mine, joinProposals, m.agenda.recordDoubt)
		m.agenda.recordOutcome(agreed, err)
		switch {
		case err == nil:
			pause = m.shareOf(m.agenda.interval)
		case m.signalled.Load():
			pause = m.agenda.interval / 8 // it calls for the stop again, until the grace period ends
		default:
			pause = 0 // this rank may be behind
		}
	}
}

func (m *meetings) shareOf(d time.Duration) time.Duration {
	return d / time.Duration(m.saver.group.WorldSize) * time.Duration(m.saver.group.Rank)
}

type reasonToLook int

const (
	pauseEnded reasonToLook = iota
	slowIterationEnded
	meetingWanted
	trainerLeaves
)

// awaitReasonToLook returns a channel to close after the look.
func (m *meetings) awaitReasonToLook(ctx context.Context, pause time.Duration) (looked chan struct{}, reason reasonToLook) {
	looked = make(chan struct{})
	select {
	case <-time.After(pause):
		return looked, pauseEnded
	case looked = <-m.lookNow:
		return looked, slowIterationEnded
	case <-m.hurried:
		reason = meetingWanted
	case <-m.leaving:
		reason = trainerLeaves
	case <-ctx.Done():
	}
	// All ranks may have the same reason at once. Most should find the flag raised.
	select {
	case <-time.After(m.shareOf(min(m.agenda.interval/8, time.Duration(m.saver.group.WorldSize)*time.Millisecond))):
	case <-ctx.Done():
	}
	return looked, reason
}

// lookForFlag raises the flag itself if this rank has a reason to.
func (m *meetings) lookForFlag(ctx context.Context, isLeaving bool) (f meetingFlag, isRaised bool, err error) {
	isRaised, err = m.lane.PollFlag(ctx, &f)
	at, isWanted := m.agenda.wantedMeeting(m.signalled.Load())
	if !isRaised && err == nil && (isWanted || isLeaving) {
		f = meetingFlag{At: at, Left: isLeaving}
		err = m.lane.RaiseFlag(ctx, &f)
		isRaised = err == nil
	}
	switch {
	case err == nil || ctx.Err() != nil:
	case isWanted:
		m.agenda.recordFailure(err)
	default:
		m.saver.store.logger().Warn("could not look for the other ranks' signals; training goes on", "error", err)
	}
	return f, isRaised, err
}

// hurry calls a meeting without waiting for the next look.
func (m *meetings) hurry() {
	select {
	case m.hurried <- struct{}{}:
	default:
	}
}

// lookWithin looks for a flag now, and waits only so long for the answer.
func (m *meetings) lookWithin(limit time.Duration) {
	looked := make(chan struct{})
	select {
	case m.lookNow <- looked:
	default:
		return // the last look is still to come
	}
	select {
	case <-looked:
	case <-m.ended: // no look will come
	case <-time.After(limit):
	}
}

// leave tells the other ranks that this one attends no more meetings.
// A panic in the last save makes the trainer leave twice.
func (m *meetings) leave() {
	if !wait.IsClosed(m.leaving) {
		close(m.leaving)
	}
}

// end stops attending. After a break no last save has shown that the other ranks are as
// far as this one, and they must not be left waiting for it at a meeting.
func (m *meetings) end(isBreak bool) {
	if isBreak {
		m.leave()
		select {
		case <-m.ended:
		case <-time.After(m.grace):
		}
	}
	m.cancel()
	<-m.ended
}
