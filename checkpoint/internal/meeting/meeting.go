// Package meeting lets the ranks of a training loop act on a signal or a clock at the same iteration.
//
// A rank that stopped at any other could wait in the store for a peer that is waiting for it in
// the trainer's own all-reduce. So the ranks agree on that iteration in the background:
//
//  1. The rank that wants to stop or save raises a flag. That names an iteration so far
//     ahead that all ranks should have seen the flag by then.
//  2. Each rank that sees it promises not to pass that iteration, or its own next if that
//     is later, before it knows the decision.
//  3. The decision is the latest of the promises.
package meeting

import (
	"cmp"
	"context"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/grace"
)

// A Series numbers the runs of all the loops of one writer.
type Series struct {
	group collective.Group
	clock *grace.Clock
	// lastSaves has a lane of its own, since a run may end while a save is under way.
	lastSaves *collective.Lane
	runs      int64
}

// NewSeries returns the Series of a group that has opened a root.
func NewSeries(group collective.Group, clock *grace.Clock) *Series {
	return &Series{group: group, clock: clock, lastSaves: group.NewLane("steps")}
}

// Options describe a run of a loop.
type Options struct {
	// Grace and Every are those of checkpoint.LoopOptions.
	Grace, Every time.Duration
	// StepsToSave is how many steps it takes for a save by the step to be due.
	StepsToSave int64
	// HasCache means that a save needs no store, so that a stop is worth making in an outage.
	HasCache bool
	// IsSignalled reports whether this rank wants to stop. Any goroutine may call it.
	IsSignalled func() bool
	// IsTimeToSave reports whether this rank wants a save by the clock.
	IsTimeToSave func() bool
}

// Start attends the meetings of the next run, until [Run.End].
func (s *Series) Start(ctx context.Context, options Options) *Run {
	interval := max(min(options.Grace/8, cmp.Or(options.Every/4, time.Hour)), time.Millisecond, s.group.ShortestPause())
	ctx, cancel := context.WithCancel(ctx)
	r := &Run{
		group: s.group, options: options, lane: s.group.NewMeetingLane("meetings"),
		agenda: &agenda{
			interval: interval, isTimeToSave: options.IsTimeToSave, grace: options.Grace, clock: s.clock, hasCache: options.HasCache,
			began: time.Now(), changed: make(chan struct{}), passedAt: time.Now(), stepsToSave: options.StepsToSave,
		},
		hurried: make(chan struct{}, 1), lookNow: make(chan chan struct{}, 1), leaving: make(chan struct{}),
		cancel: cancel, ended: make(chan struct{}),
	}
	// Ranks may end a run at different meetings, so each run starts from a number of its own.
	s.runs++
	r.lane.SkipTo(s.runs << 32)
	go r.attend(ctx)
	return r
}

// An Iteration is one that the trainer has just completed.
type Iteration struct {
	// IsSaveDue means that all ranks save now by the step, whatever the meetings say.
	IsSaveDue   bool
	StepsToSave int64
	LastSave    time.Time
}

// An Outcome is what all ranks do after an iteration.
type Outcome struct {
	Stop, Save bool
	// MissedSaves is how many saves the other ranks have begun while an outage hid that from this one.
	MissedSaves int64
	// Failure is that of a meeting that has failed since the last iteration.
	Failure error
}

// Pass waits until the trainer may go on from an iteration, which is at once unless it has promised not to.
func (r *Run) Pass(ctx context.Context, it Iteration) Outcome {
	if r.group.WorldSize == 1 {
		return Outcome{Stop: r.options.IsSignalled(), Save: r.options.IsTimeToSave()}
	}
	// If another iteration could use up the grace period, do not miss a flag by a moment.
	took := r.agenda.timeIteration(it.LastSave)
	if r.agenda.isSlow(took) {
		r.lookWithin(ctx, took/50)
	}
	next, isMeetingWanted, err := r.agenda.pass(ctx, it)
	if err != nil {
		return Outcome{Failure: err}
	}
	if hasSlowedDown := r.agenda.noteSlowdown(took); isMeetingWanted || hasSlowedDown {
		r.hurry()
	}
	if next.Stop {
		r.leave() // more looks would slow down the last save
	}
	return next
}

// AgreeOnLastSave asks, at the end of a run, whether any rank wants one more save. next is the
// number of this rank's next save: an outage may have ended too late for a meeting to tell of one.
func (s *Series) AgreeOnLastSave(ctx context.Context, isWanted bool, next int64) Outcome {
	type wish struct {
		Save bool
		Next int64
	}
	agreed, err := collective.Decide(ctx, s.lastSaves.BeginAt(s.runs), wish{isWanted, next}, nil, func(wishes []wish) (all wish, _ error) {
		for _, w := range wishes {
			all = wish{all.Save || w.Save, max(all.Next, w.Next)}
		}
		return all, nil
	})
	return Outcome{Save: agreed.Save, MissedSaves: max(0, agreed.Next-next), Failure: err}
}
