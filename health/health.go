// Package health describes what a save has found in the values that it stored: NaNs,
// infinities, and replicas that differ.
package health

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
)

// A Role says what an array is for, and so how bad a value in it is that is not finite.
type Role int

const (
	// Model is for weights that may have masks and bounds among them. A NaN or a stray
	// infinity is Diverged.
	Model Role = iota
	// Weights is for weights and optimizer state alone. Any such value is Diverged.
	Weights
	// Other is for histories, statistics and the like. It is never Diverged.
	Other
	// Exempt is for arrays that hold such values by design. They are Expected.
	Exempt
	// Unsure is for what may be a weight or a buffer. It is like Other, but Diverged once nothing is finite.
	Unsure
	// Masked is Unsure for weights that are infinite by design. Any infinity is Expected.
	Masked
)

// A Severity says what follows from a Finding.
type Severity string

// The severities, from the mildest.
const (
	// Expected is no alarm. A prune still keeps the checkpoint from before it began.
	Expected Severity = "expected"
	// Minor makes a checkpoint unhealthy, and is otherwise like Expected.
	Minor Severity = "minor"
	// Suspect also keeps a checkpoint from taking the place of a better one.
	Suspect Severity = "suspect"
	// Diverged also stops a loop, and makes a load of the newest pass the checkpoint.
	Diverged Severity = "diverged"
)

func (s Severity) level() int { return slices.Index([]Severity{Expected, Minor, Suspect, Diverged}, s) }

// A Finding is about one array or table.
type Finding struct {
	Severity Severity `json:"severity"`
	Part     string   `json:"part"`
	Name     string   `json:"name"`
	// Rank is the lowest that stored such values, or whose replica differs.
	Rank int `json:"rank"`
	// NaNs and Infinities are among so many Values. Shards that have none do not count.
	NaNs       int64 `json:"nans,omitempty"`
	Infinities int64 `json:"infinities,omitempty"`
	Values     int64 `json:"values,omitempty"`
	// Differs means that Rank's replica is not the one that was stored.
	Differs bool `json:"differs,omitempty"`
	// Note, if set, says instead what else is wrong, as with a gradient scaler that skips every step.
	Note string `json:"note,omitempty"`
}

func (f Finding) String() string {
	what := "not finite"
	switch {
	case f.Differs:
		return fmt.Sprintf("%s differs on rank %d from the replica that is stored", plain(f.Name), f.Rank)
	case f.Note != "":
		return plain(f.Name + " " + f.Note)
	case f.Infinities == 0:
		what = "NaN"
	case f.NaNs == 0:
		what = "infinite"
	}
	where := ""
	if f.Part != "tensors" && f.Part != "files" { // which users of Python and of the command never name
		where = " of part " + plain(f.Part)
	}
	if f.Rank > 0 {
		where += fmt.Sprint(" on rank ", f.Rank)
	}
	return fmt.Sprintf("%s%s is %s in %d of %d values", plain(f.Name), where, what, f.NaNs+f.Infinities, f.Values)
}

// plain quotes a name only if a terminal would not show it as text.
func plain(name string) string {
	if strings.ContainsFunc(name, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(name)
	}
	return name
}

// compareArrays tells an array's values from its replicas, whose Findings have no Values.
func compareArrays(a, b Finding) int {
	return cmp.Or(strings.Compare(a.Part, b.Part), strings.Compare(a.Name, b.Name), cmp.Compare(min(a.Values, 1), min(b.Values, 1)))
}

func compareWorstFirst(a, b Finding) int {
	return cmp.Or(cmp.Compare(b.Severity.level(), a.Severity.level()), compareArrays(a, b))
}

// A Scanner is written the bytes of one file, and then says what it has found. It never fails.
type Scanner interface {
	io.Writer
	Findings() []Finding
}

// maxFindings bounds a Report, which every rank sends and the manifest holds.
const maxFindings = 16

// A Report is the health of one checkpoint.
type Report struct {
	// Scanned is false for a checkpoint of an earlier release, until `ckpt verify` has read it.
	Scanned bool `json:"scanned"`
	// Findings are the 16 worst, worst first. Omitted counts the others, once for each rank.
	Findings []Finding `json:"findings,omitempty"`
	Omitted  int       `json:"omitted,omitempty"`
}

// Join returns the Report of all that the others have found, with one Finding for each array.
func Join(reports ...Report) Report {
	joined := Report{Scanned: true}
	var all []Finding
	for _, r := range reports {
		joined.Scanned, joined.Omitted = joined.Scanned && r.Scanned, joined.Omitted+r.Omitted
		all = append(all, r.Findings...)
	}
	slices.SortFunc(all, func(a, b Finding) int { return cmp.Or(compareArrays(a, b), cmp.Compare(a.Rank, b.Rank)) })
	for i, f := range all {
		if i == 0 || compareArrays(f, all[i-1]) != 0 {
			joined.Findings = append(joined.Findings, f)
			continue
		}
		sum := &joined.Findings[len(joined.Findings)-1]
		sum.NaNs, sum.Infinities, sum.Values = sum.NaNs+f.NaNs, sum.Infinities+f.Infinities, sum.Values+f.Values
		if f.Severity.level() > sum.Severity.level() {
			sum.Severity = f.Severity
		}
	}
	slices.SortFunc(joined.Findings, compareWorstFirst)
	if excess := len(joined.Findings) - maxFindings; excess > 0 {
		joined.Findings, joined.Omitted = slices.Clone(joined.Findings[:maxFindings]), joined.Omitted+excess
	}
	return joined
}

// Is reports whether any Finding is at least that severe. A checkpoint is unhealthy if it Is(Minor).
func (r Report) Is(severity Severity) bool {
	return len(r.Findings) > 0 && r.Findings[0].Severity.level() >= severity.level()
}

// IsWayBackFrom reports whether r has not diverged, and the next checkpoint has a Finding
// that r lacks, or a more severe one.
func (r Report) IsWayBackFrom(next Report) bool {
	return !r.Is(Diverged) && slices.ContainsFunc(next.Findings, func(f Finding) bool {
		if last := len(r.Findings) - 1; r.Omitted > 0 && last >= 0 && compareWorstFirst(f, r.Findings[last]) > 0 {
			return false // it may be among the omitted
		}
		return !slices.ContainsFunc(r.Findings, func(old Finding) bool {
			return compareArrays(old, f) == 0 && old.Severity.level() >= f.Severity.level()
		})
	})
}

// String says why a checkpoint is unhealthy, and is empty if it is not.
func (r Report) String() string {
	const mostNamed = 3
	var named []string
	for _, f := range r.Findings {
		switch {
		case f.Severity.level() < Minor.level():
		case len(named) == mostNamed:
			return strings.Join(named, "; ") + "; and more"
		default:
			named = append(named, f.String())
		}
	}
	return strings.Join(named, "; ")
}
