package rehearse

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// A baseline is what the two unbroken runs have shown.
type baseline struct {
	saves, second []moment
	// unsteady holds the items that differ between the two. changing holds those that
	// change in the course of a run; the others are settings, or facts about the start.
	unsteady, changing map[key]bool
}

func newBaseline(first, second life) baseline {
	b := baseline{saves: first.saves, second: second.saves, unsteady: map[key]bool{}, changing: map[key]bool{}}
	previous := first.start
	for i, now := range first.saves {
		if i < len(second.saves) {
			for _, k := range differing(now, second.saves[i]) {
				b.unsteady[k] = true
			}
		}
		for _, k := range differing(previous, now) {
			b.changing[k] = b.changing[k] || previous.has(k)
		}
		previous = now
	}
	return b
}

func (m moment) has(k key) bool {
	_, ok := m.items[k]
	return ok
}

// differing returns the items that differ, in order. Only one of the state counts if it is missing on one side.
func differing(a, b moment) (keys []key) {
	for k, it := range a.items {
		if other, ok := b.items[k]; other.Digest != it.Digest && (ok || it.Sort == state) {
			keys = append(keys, k)
		}
	}
	for k, it := range b.items {
		if !a.has(k) && it.Sort == state {
			keys = append(keys, k)
		}
	}
	slices.SortFunc(keys, func(x, y key) int { return cmp.Or(strings.Compare(x.path, y.path), x.rank-y.rank) })
	return keys
}

// ofSort keeps the keys whose item, in either moment, is of one of the sorts.
func ofSort(keys []key, a, b moment, sorts ...sort) []key {
	return slices.DeleteFunc(slices.Clone(keys), func(k key) bool {
		return !slices.Contains(sorts, cmp.Or(a.items[k].Sort, b.items[k].Sort))
	})
}

// paths names each once, however many ranks have it.
func paths(keys []key) []string {
	names := make([]string, len(keys))
	for i, k := range keys {
		names[i] = k.path
	}
	return slices.Compact(names)
}

func (b baseline) notRepeatable() (_ Result, found bool) {
	result := newResult(NotRepeatable)
	for i, first := range b.saves {
		result.Step = &first.step
		if i >= len(b.second) || b.second[i].step != first.step {
			result.Causes = []string{"the unbroken runs have saved different steps"}
			return result, true
		}
		keys := differing(first, b.second[i])
		if result.Paths = paths(ofSort(keys, first, b.second[i], state)); len(result.Paths) > 0 {
			result.Causes = []string{whyNotRepeatable(paths(ofSort(keys, first, b.second[i], generator)))}
			return result, true
		}
	}
	return Result{}, false
}

// judge compares one life of the broken run with the baseline's saves from first up to end.
func (b baseline) judge(result *Result, l life, first, end int) {
	for i, want := range b.saves[first:end] {
		differs := func(paths, causes []string) {
			result.Verdict, result.Step, result.Paths, result.Causes = Differs, &want.step, paths, causes
		}
		if i >= len(l.saves) {
			differs([]string{}, []string{whyItEnded(l.failure)})
			return
		}
		got := l.saves[i]
		if got.step != want.step {
			differs([]string{}, []string{fmt.Sprintf("the restarted trainer saved step %d next: it has not resumed from its checkpoint", got.step)})
			return
		}

		keys := b.meaningful(differing(want, got), want, got)
		var lost []key
		if first > 0 {
			lost = notRestored(keys, b.saves[first-1], l.start)
		}
		// What is no part of the state counts only if it is weights or the like, and not a line for a log.
		serious := ofSort(keys, want, got, state)
		if len(serious) == 0 {
			serious = ofSort(keys, want, got, object, tensor)
		}
		if len(serious) > 0 {
			differs(paths(serious), causes(keys, lost, want, got))
			result.StartOver = []string{}
			return
		}
		result.StartOver = append(result.StartOver, paths(lost)...)
		slices.Sort(result.StartOver)
		result.StartOver = slices.Compact(result.StartOver)
	}
}

func (b baseline) meaningful(keys []key, want, got moment) []key {
	return slices.DeleteFunc(keys, func(k key) bool {
		isState := cmp.Or(want.items[k].Sort, got.items[k].Sort) == state
		return b.unsteady[k] || !isState && !b.changing[k]
	})
}

// notRestored keeps the variables that differed already when the restarted trainer was about to go on.
func notRestored(keys []key, atKill, atRestart moment) []key {
	return slices.DeleteFunc(slices.Clone(keys), func(k key) bool {
		return !atKill.has(k) || !atRestart.has(k) || atKill.items[k].Digest == atRestart.items[k].Digest
	})
}
