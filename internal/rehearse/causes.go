package rehearse

import (
	"fmt"
	"slices"
	"strings"
)

const mostCauses = 5

// causes explains a difference, the likeliest cause first. keys differ now, and lost have since the restart.
func causes(keys, lost []key, want, got moment) (found []string) {
	add := func(keys []key, describe func(k key) string) {
		for _, k := range slices.CompactFunc(keys, func(a, b key) bool { return a.path == b.path }) {
			found = append(found, describe(k))
		}
	}
	leftOut := func(k key) string { return describeLeftOut(k, want.items[k], got.items[k]) }
	add(ofSort(lost, want, got, object), leftOut)
	add(outermost(ofSort(lost, want, got, tensor)), leftOut)
	add(ofSort(lost, want, got, counter, generator), leftOut)
	if len(found) == 0 {
		found = otherCauses(keys, want, got)
		// A loss that is only logged differs whenever anything does, so these come last.
		add(outermost(ofSort(lost, want, got, number)), leftOut)
	}
	if len(found) == 0 {
		found = []string{"none of the trainer's variables explains it. Look for an iterator, a closure or a library's object that changes as it trains"}
	}
	return found[:min(len(found), mostCauses)]
}

func describeLeftOut(k key, want, got item) string {
	values := ""
	if want.isShown() && got.isShown() && want.Sort != object {
		values = fmt.Sprintf(": it is %s, and %s in an unbroken run", got.Digest, want.Digest)
	}
	what := map[sort]string{counter: "a counter", generator: "a random generator"}[want.Sort]
	switch {
	case strings.Contains(want.Type, "LR") || strings.Contains(want.Type, "Sched"):
		what = "a scheduler"
	case strings.Contains(want.Type, "Averaged"):
		what = "an average of the weights"
	}
	if what != "" {
		what += ": "
	}
	return fmt.Sprintf("%s (%s%s) is not restored%s. Put it in the state", k, what, want.Type, values)
}

// otherCauses looks at what is made anew in each step.
func otherCauses(keys []key, want, got moment) (found []string) {
	if batches := paths(outermost(ofSort(keys, want, got, tensor))); len(batches) > 0 {
		var loaders []string
		for k, it := range want.items {
			if it.Sort == loader && !slices.Contains(loaders, k.path) {
				loaders = append(loaders, k.path)
			}
		}
		slices.Sort(loaders)
		if len(loaders) > 0 {
			found = append(found, fmt.Sprintf("the data may come in another order, since %s differ. Put ckpt.Batches(%s) in the state, and take the batches from it",
				strings.Join(batches[:min(len(batches), mostCauses)], ", "), loaders[0]))
		}
	}
	if generators := paths(ofSort(keys, want, got, generator)); len(generators) > 0 {
		found = append(found, fmt.Sprintf("%s has drawn other numbers. Look for something outside the state that draws from it, such as a loader. "+
			"In a loop of your own, load with generators=True", generators[0]))
	}
	return found
}

// outermost keeps one item of each variable, since a dict of weights is left out as a whole.
func outermost(keys []key) []key {
	return slices.CompactFunc(keys, func(a, b key) bool {
		return strings.Split(a.path, ".")[0] == strings.Split(b.path, ".")[0]
	})
}

func whyItEnded(failure error) string {
	if failure != nil {
		return fmt.Sprintf("the restarted trainer has failed (%v). Its own output says why", failure)
	}
	return "the restarted trainer has ended early"
}

func whyNotRepeatable(generators []string) string {
	if len(generators) > 0 {
		return "if the trainer draws from one of these, seed it: " + strings.Join(generators, ", ") +
			". Otherwise look for a clock, the order of a set, or a kernel that is not deterministic"
	}
	return "look for a clock, the order of a set, or a kernel that is not deterministic"
}
