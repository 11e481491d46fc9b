package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/keep"
)

// A Policy says which checkpoints to keep: those that any of its rules selects.
// The newest, the newest sound one, pinned ones, the way back from unhealthy ones, and
// whatever a kept one reads from always stay. The zero Policy keeps everything.
type Policy struct {
	// Last keeps so many of the newest.
	Last int
	// Best keeps so many with the lowest metric named BestBy, or with the highest
	// if Maximize is set. NaN and missing values rank last; ties go to the newer.
	Best     int
	BestBy   string
	Maximize bool
	// Unscored keeps so many of the newest that lack the metric BestBy, which gives an
	// evaluator time to add it with [Store.Annotate].
	Unscored int
	// Every keeps one for each so many steps: those at a multiple of it, or else the first after it.
	Every int64
	// Within keeps those that are no older than this.
	Within time.Duration
}

// Validate reports rules that make no sense.
func (p Policy) Validate() error {
	if p.Last < 0 || p.Best < 0 || p.Unscored < 0 || p.Every < 0 || p.Within < 0 {
		return errors.New("retention rules must not be negative")
	}
	if (p.Best > 0) != (p.BestBy != "") {
		return errors.New("keeping the best checkpoints takes both a count and a metric")
	}
	if metric, _, err := keep.ParseScore(p.BestBy); err == nil {
		return fmt.Errorf("BestBy takes only the metric's name, %q, and Maximize the direction", metric)
	}
	if p.Unscored > 0 && p.Best == 0 {
		return errors.New("keeping unscored checkpoints takes a rule for the best ones, which names the score")
	}
	return nil
}

// Union returns the rules of both. It fails if they name two metrics or two intervals.
func (p Policy) Union(other Policy) (Policy, error) {
	if p.BestBy != "" && other.BestBy != "" && (p.BestBy != other.BestBy || p.Maximize != other.Maximize) {
		return p, errors.New("they do not agree on which checkpoints are the best")
	}
	if p.Every > 0 && other.Every > 0 && p.Every != other.Every {
		return p, fmt.Errorf("one keeps every %d steps, and the other every %d", p.Every, other.Every)
	}
	return Policy{
		Last: max(p.Last, other.Last), Unscored: max(p.Unscored, other.Unscored), Every: max(p.Every, other.Every), Within: max(p.Within, other.Within),
		Best: max(p.Best, other.Best), BestBy: cmp.Or(p.BestBy, other.BestBy), Maximize: p.Maximize || other.Maximize,
	}, nil
}

// A Verdict records why a checkpoint stays. No reasons means that it goes.
type Verdict struct {
	Info
	Reasons []string
}

// Plan gives a verdict on each checkpoint, oldest first, with no I/O. One that has a
// Problem, is Abandoned or has diverged counts toward no rule.
func (p Policy) Plan(infos []Info, now time.Time) []Verdict {
	verdicts := make([]Verdict, len(infos))
	for i, info := range infos {
		verdicts[i].Info = info
	}
	slices.SortFunc(verdicts, func(a, b Verdict) int { return cmp.Compare(a.Number, b.Number) })
	var newest *Verdict
	var sound []*keep.Candidate // newest first
	for i := range slices.Backward(verdicts) {
		v := &verdicts[i]
		if v.Abandoned {
			continue
		}
		newest = cmp.Or(newest, v)
		if v.Problem == nil {
			sound = append(sound, &keep.Candidate{Status: v.Status, Time: v.Time, Health: v.Health, KeepIf: v.keepIf})
			v.keepIf(v != newest && len(sound) == 1, "newest sound")
		}
	}
	for i := range verdicts {
		v := &verdicts[i]
		v.keepIf(v == newest, "newest")
		v.keepIf(v.Pinned, "pinned")
		// Without a manifest, nothing proves that the folder is ours to delete.
		v.keepIf(v.hasUnreadableManifest(), "unreadable manifest")
		v.keepIf(len(sound) == 0, "no sound checkpoint")
		v.keepIf(p.keepsAll(), "no rule")
	}
	keep.Rules(p).Apply(sound, now)
	keepAncestors(verdicts)
	return verdicts
}

// competitiveRules returns the rules under which one checkpoint takes another's place.
func (p Policy) competitiveRules() Policy {
	return Policy{Last: max(1, p.Last), Best: p.Best, BestBy: p.BestBy, Maximize: p.Maximize, Unscored: p.Unscored}
}

func (p Policy) keepsAll() bool { return p.Last <= 0 && p.Best <= 0 && p.Every <= 0 && p.Within <= 0 }

func (v *Verdict) keepIf(condition bool, reason string) {
	if condition && !slices.Contains(v.Reasons, reason) {
		v.Reasons = append(v.Reasons, reason)
	}
}

// keepAncestors goes newest first, so it reaches the ancestors of ancestors.
func keepAncestors(verdicts []Verdict) {
	neededBy := map[int64]int64{}
	for i := range slices.Backward(verdicts) {
		v := &verdicts[i]
		child, needed := neededBy[v.Number]
		v.keepIf(needed, fmt.Sprint("base of ", child))
		if len(v.Reasons) > 0 {
			for _, n := range v.Ancestors {
				neededBy[n] = v.Number
			}
		}
	}
}
