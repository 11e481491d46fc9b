package journal

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// A Report says where the time went, from the first step of the oldest record to the last of the newest.
type Report struct {
	// Starts counts all that the root has had. Lives has the newest, and the figures are of those.
	Starts int64
	Lives  []Life

	StepsKept, StepsRedone int64
	// Elapsed is Useful, Redone, Stall and Downtime together. Downtime lies between one start's
	// last step and the next one's first.
	Elapsed, Useful, Redone, Stall, Downtime time.Duration
	LongestStall                             time.Duration

	// Failures counts the starts that ended without a last save.
	Failures int
	// Unhealthy and LastUnhealthy are as in Start.
	Unhealthy     int
	LastUnhealthy string
	// Interval is the time between saves that would lose least. It is 0 without a failure or a save.
	Interval      time.Duration
	IntervalSteps int64
}

// A Life is a start, with what the next one has shown of its end.
type Life struct {
	Start
	// Lost counts its steps that the next start did not go on from.
	Lost int64
}

// Goodput is the share of the time that went into steps which were kept.
func (r Report) Goodput() float64 {
	if r.Elapsed <= 0 {
		return 1
	}
	return min(r.Useful.Seconds()/r.Elapsed.Seconds(), 1)
}

// A stretch is steps that one start has made, and that still count.
type stretch struct {
	from, to int64
	perStep  float64 // seconds
}

// Summarize does no I/O.
func Summarize(starts []Start) (r Report) {
	var kept []stretch
	var training, saveTime time.Duration
	var saves int
	for i, s := range starts {
		life := Life{Start: s}
		if i+1 < len(starts) {
			life.endBefore(starts[i+1])
			r.Downtime += max(0, starts[i+1].First.Time.Sub(life.Last.Time))
		}
		if life.Ending == Killed || life.Ending == Failed || life.Lost > 0 && life.Ending == Left {
			r.Failures++
		}
		stall := life.Stalled()
		made := max(0, life.Last.Step-life.First.Step+life.RolledBack)
		perStep := max(0, life.Ran()-stall-life.RollbackTime).Seconds() / float64(max(made, 1))
		kept = append(cutAt(kept, life.Lowest), stretch{life.Lowest, life.Last.Step, perStep})

		r.Starts, r.Lives = max(life.Number, r.Starts+1), append(r.Lives, life)
		r.Unhealthy, r.LastUnhealthy = r.Unhealthy+life.Unhealthy, cmp.Or(life.LastUnhealthy, r.LastUnhealthy)
		r.StepsRedone += life.Lost + max(0, life.RolledBack)
		r.Stall, r.LongestStall = r.Stall+stall, max(r.LongestStall, life.LongestStall)
		training, saveTime, saves = training+life.Ran()-stall, saveTime+life.SaveTime, saves+life.Saves
	}
	for _, s := range kept {
		r.StepsKept += max(0, s.to-s.from)
		r.Useful += seconds(float64(max(0, s.to-s.from)) * s.perStep)
	}
	r.Useful = min(r.Useful, training)
	r.Redone, r.Elapsed = training-r.Useful, training+r.Stall+r.Downtime
	r.suggestInterval(starts, saveTime, saves)
	return r
}

// Ran is the time from its first step to its last.
func (l Life) Ran() time.Duration { return max(0, l.Last.Time.Sub(l.First.Time)) }

// Stalled is how long saves held it up between its first step and its last.
func (l Life) Stalled() time.Duration { return min(l.Stall-l.StallAtEnd, l.Ran()) }

// endBefore completes a record that was last written some time before its start ended.
func (l *Life) endBefore(next Start) {
	if l.Ending == "" {
		l.Ending = Killed
		if seen := next.Predecessor; seen != nil && seen.Time.After(l.Last.Time) && seen.Time.Before(next.First.Time) {
			l.Last = *seen
		}
		// The next start has found a save of it, so it came at least that far.
		if ahead, made := next.First.Step-l.Last.Step, l.Last.Step-l.First.Step+l.RolledBack; ahead > 0 {
			took := seconds(float64(ahead) * l.Ran().Seconds() / float64(max(made, 1)))
			l.Last = Point{next.First.Step, l.Last.Time.Add(min(took, max(0, next.First.Time.Sub(l.Last.Time))))}
		}
	}
	l.Lost = max(0, l.Last.Step-next.First.Step)
}

func cutAt(stretches []stretch, step int64) []stretch {
	stretches = slices.DeleteFunc(stretches, func(s stretch) bool { return s.from >= step })
	for i := range stretches {
		stretches[i].to = min(stretches[i].to, step)
	}
	return stretches
}

// suggestInterval is Young's formula: the root of twice a save's stall times the time between failures.
// A save cannot begin before the last is written, so that bounds it from below.
func (r *Report) suggestInterval(starts []Start, saveTime time.Duration, saves int) {
	if r.Failures == 0 || saves == 0 {
		return
	}
	var stall time.Duration
	for _, s := range starts {
		stall += s.Stall
	}
	betweenFailures := (r.Elapsed - r.Downtime).Seconds() / float64(r.Failures)
	r.Interval = max(seconds(math.Sqrt(2*stall.Seconds()/float64(saves)*betweenFailures)), saveTime/time.Duration(saves))
	if r.Useful > 0 {
		r.IntervalSteps = max(1, int64(math.Round(r.Interval.Seconds()*float64(r.StepsKept)/r.Useful.Seconds())))
	}
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }
