package checkpoint

import (
	"math"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
)

// askOtherRanks returns what all ranks do after this iteration, besides a save that isDue
// by the step. The error is that of a meeting that has failed since the last call.
func (l *Loop) askOtherRanks(isDue bool) (proposal, error) {
	m := l.meetings
	if m == nil {
		return proposal{Stop: l.signalled.Load(), Save: l.isTimeToSave()}, nil
	}
	// If another iteration could use up the grace period, do not miss a flag by a moment.
	took := m.agenda.timeIteration(l.lastSave)
	if m.agenda.isSlow(took) {
		m.lookWithin(took / 50)
	}
	item, err := m.agenda.pass(l.ctx, isDue, l.stepsToSave(), l.isTimeToSave)
	if err != nil {
		return proposal{}, err
	}
	hasSlowedDown := m.agenda.noteSlowdown(took)
	if item.isMeetingWanted || hasSlowedDown {
		m.hurry()
	}
	if item.agreed.Stop {
		m.leave() // more looks would slow down the last save
	}
	if item.missedSaves > 0 {
		release, err := l.saver.takeTurn(l.ctx)
		if err != nil {
			return proposal{}, err
		}
		defer release()
		l.saver.skipMissedSaves(item.missedSaves)
	}
	return item.agreed, item.failure
}

// stepsToSave returns how many more steps it takes for a save by the step to be due.
func (l *Loop) stepsToSave() int64 {
	if l.options.EverySteps == 0 {
		return math.MaxInt64
	}
	return l.options.EverySteps - l.Status.Step%l.options.EverySteps
}

// agreeToSave reports whether any rank wants a last save.
func (l *Loop) agreeToSave(wanted bool) (bool, error) {
	s := l.saver
	ctx, end := s.store.begin(l.ctx)
	defer end()
	release, err := s.takeTurn(ctx)
	if err != nil {
		return false, err
	}
	defer release()
	type wish struct {
		Save bool
		Next int64
	}
	agreed, err := collective.Decide(ctx, s.steps.BeginAt(s.runs), wish{wanted, s.next}, nil, func(wishes []wish) (all wish, _ error) {
		for _, w := range wishes {
			all = wish{all.Save || w.Save, max(all.Next, w.Next)}
		}
		return all, nil
	})
	// An outage may have ended too late for the meetings to tell this rank of a save.
	s.skipMissedSaves(agreed.Next - s.next)
	return agreed.Save, err
}

// skipMissedSaves puts this rank back in step with ranks that began saves without it.
func (s *Saver) skipMissedSaves(count int64) {
	for range count {
		s.commits.Begin()
		s.skipSave()
	}
}
