package checkpoint

import (
	"cmp"
	"math/bits"
	"slices"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
)

// meetings say when a Loop's ranks agree on what the clock and signals ask for.
//
// They meet only at iterations that were fixed beforehand: a rank that waited at any
// other could block a peer in the trainer's own collectives. Those are the multiples of
// stride, a power of two, so ranks that an outage left with different strides meet again.
type meetings struct {
	iterations, stride int64
	lastIteration      int64
	lastMeeting        time.Time
	failedMeetings     int // in a row
}

// maxStrideDoublings bounds how far failed meetings, each slow, are spread out.
const maxStrideDoublings = 6

type report struct {
	Signalled bool
	NextSave  int64
}

type agreement struct {
	Stop, Save       bool
	Stride, NextSave int64
}

func (l *Loop) meetOtherRanks() (agreement, error) {
	l.iterations++
	l.saver.iterations++
	if l.iterations%l.stride != 0 {
		return agreement{}, nil
	}
	iterationTime := time.Since(l.lastMeeting) / time.Duration(l.iterations-l.lastIteration)
	agreed, err := l.holdMeeting(iterationTime)
	l.lastIteration, l.lastMeeting = l.iterations, time.Now()
	if err != nil {
		l.failedMeetings++
		if l.failedMeetings <= maxStrideDoublings {
			l.stride *= 2
		}
		return agreement{}, err
	}
	l.stride, l.failedMeetings = agreed.Stride, 0
	return agreed, nil
}

func (l *Loop) holdMeeting(iterationTime time.Duration) (agreement, error) {
	s := l.saver
	if s.group.WorldSize == 1 {
		return agreement{Stop: l.signalled.Load(), Save: l.isTimeToSave(), Stride: 1}, nil
	}
	ctx, end := s.store.begin(l.ctx)
	defer end()
	release, err := s.takeTurn(ctx)
	if err != nil {
		return agreement{}, err
	}
	defer release()
	mine := report{Signalled: l.signalled.Load(), NextSave: s.next}
	agreed, err := collective.Decide(ctx, s.steps.BeginAt(2*s.iterations), mine, nil, func(reports []report) (agreement, error) {
		a := agreement{Save: l.isTimeToSave(), Stride: l.nextStride(iterationTime)}
		for _, theirs := range reports {
			a.Stop, a.NextSave = a.Stop || theirs.Signalled, max(a.NextSave, theirs.NextSave)
		}
		return a, nil
	})
	// A rank that missed a meeting has also missed the save that it called for.
	for err == nil && s.next < agreed.NextSave {
		s.commits.Begin()
		s.skipSave()
	}
	return agreed, err
}

// nextStride aims at five or more meetings in a grace period.
func (l *Loop) nextStride(iterationTime time.Duration) int64 {
	interval := min(l.options.Grace/5, cmp.Or(l.options.Every/2, time.Hour))
	// Grow with care: the first iterations may not be typical.
	stride := min(4*l.stride, max(1, int64(interval/(iterationTime+1))))
	return 1 << (bits.Len64(uint64(stride)) - 1)
}

// agreeToSave reports whether any rank wants a last save.
func (l *Loop) agreeToSave(wanted bool) (bool, error) {
	ctx, end := l.saver.store.begin(l.ctx)
	defer end()
	op := l.saver.steps.BeginAt(2*l.saver.iterations + 1)
	return collective.Decide(ctx, op, wanted, nil, func(wishes []bool) (bool, error) { return slices.Contains(wishes, true), nil })
}
