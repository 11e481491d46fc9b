// Package keep applies the keep rules, with no I/O.
package keep

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/trainstatus"
)

// Rules has the fields of checkpoint.Policy, which explains them.
type Rules struct {
	Last, Best int
	BestBy     string
	Maximize   bool
	Unscored   int
	Every      int64
	Within     time.Duration
}

// A Candidate is a checkpoint that the rules may keep.
type Candidate struct {
	Status trainstatus.Status
	Time   time.Time
	Health health.Report
	// KeepIf records a reason for it to stay, if the condition holds.
	KeepIf func(condition bool, reason string)
}

// Apply takes the checkpoints that are sound and not abandoned, newest first.
func (r Rules) Apply(sound []*Candidate, now time.Time) {
	keepWayBack(sound)
	// A run goes on from a suspect checkpoint, so the rules may keep one. But it takes no other's place.
	resumable, trusted := milderThan(health.Diverged, sound), milderThan(health.Suspect, sound)
	r.keepLast(trusted)
	if r.Every > 0 {
		r.keepEvery(trusted)
		r.keepEvery(resumable)
	}
	for _, c := range resumable {
		c.KeepIf(r.Within > 0 && now.Sub(c.Time) <= r.Within, fmt.Sprint("within ", r.Within))
	}
	if r.Best > 0 {
		r.keepBest(trusted)
		r.keepBest(resumable)
		r.keepUnscored(resumable)
	}
}

func milderThan(severity health.Severity, candidates []*Candidate) []*Candidate {
	return slices.DeleteFunc(slices.Clone(candidates), func(c *Candidate) bool { return c.Health.Is(severity) })
}

// keepWayBack keeps the last checkpoint before each new finding, and so also the newest
// healthy one. It keeps two unhealthy ones as evidence.
func keepWayBack(sound []*Candidate) {
	var unhealthy []*Candidate
	for i, c := range sound {
		c.KeepIf(i > 0 && c.Health.IsWayBackFrom(sound[i-1].Health), "way back")
		if c.Health.Is(health.Suspect) {
			unhealthy = append(unhealthy, c)
		}
	}
	if len(unhealthy) > 0 {
		unhealthy[0].KeepIf(true, "newest unhealthy")
		unhealthy[len(unhealthy)-1].KeepIf(true, "first unhealthy")
	}
}

// keepLast also reaches so many steps back, since a run that heals itself saves one step several times.
func (r Rules) keepLast(sound []*Candidate) {
	steps := 0
	for i, c := range sound {
		isOtherStep := i == 0 || c.Status.Step != sound[i-1].Status.Step
		c.KeepIf(i < r.Last || isOtherStep && steps < r.Last, fmt.Sprint("last ", r.Last))
		if isOtherStep {
			steps++
		}
	}
}

func (r Rules) keepEvery(sound []*Candidate) {
	reason := fmt.Sprintf("every %d steps", r.Every)
	earliest := map[int64]*Candidate{} // of each stretch of steps
	for _, c := range sound {
		step := c.Status.Step
		c.KeepIf(step%r.Every == 0, reason)
		if other := earliest[step/r.Every]; other == nil || step < other.Status.Step {
			earliest[step/r.Every] = c
		}
	}
	for stretch, c := range earliest {
		c.KeepIf(stretch > 0, reason)
	}
}

func (r Rules) keepBest(sound []*Candidate) {
	anyMeasured := false
	score := func(c *Candidate) float64 {
		value, measured := c.Status.Metrics[r.BestBy]
		if !measured {
			return math.NaN()
		}
		anyMeasured = true
		if r.Maximize {
			return value
		}
		return -value
	}
	ranked := slices.Clone(sound)
	// cmp.Compare puts NaN below every number.
	slices.SortStableFunc(ranked, func(a, b *Candidate) int { return cmp.Compare(score(b), score(a)) })
	for i, c := range ranked {
		c.KeepIf(i < r.Best, fmt.Sprintf("best %d by %s", r.Best, r.BestBy))
		// A mistyped name must not cost the best checkpoint.
		c.KeepIf(i >= r.Best && !anyMeasured, "no checkpoint has metric "+r.BestBy)
	}
}

func (r Rules) keepUnscored(sound []*Candidate) {
	kept := 0
	for _, c := range sound {
		if _, isScored := c.Status.Metrics[r.BestBy]; !isScored && kept < r.Unscored {
			c.KeepIf(true, "no "+r.BestBy+" yet")
			kept++
		}
	}
}
