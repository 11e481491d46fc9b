package convert

import (
	"bytes"
	"math"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/numbers"
)

// A Drift measures how far numbers have moved. Largest and Relative leave out
// values that are not finite on both sides.
type Drift struct {
	// Values is how many were compared, and Changed how many differ in any bit.
	Values  int64 `json:"values"`
	Changed int64 `json:"changed"`
	// Largest is the largest absolute change.
	Largest float64 `json:"largest"`
	// Relative is the L2 norm of the change over that of the old values. It is nil
	// if the old values are all zero.
	Relative *float64 `json:"relative,omitempty"`
	NewNaNs  int64    `json:"new_nans"`
	NewInfs  int64    `json:"new_infs"`

	oldSquares, changeSquares float64
}

// add takes in one pair of values, and reports whether it is the largest change so far.
func (d *Drift) add(before, after float64, changed bool) (largest bool) {
	d.Values++
	if numbers.IsFinite(before) {
		d.oldSquares += before * before
	}
	if !changed {
		return false
	}
	d.Changed++
	if !numbers.IsFinite(before) || !numbers.IsFinite(after) {
		d.countNew(before, after)
		return false
	}
	change := min(math.Abs(after-before), math.MaxFloat64)
	d.changeSquares += change * change
	if change <= d.Largest {
		return false
	}
	d.Largest = change
	return true
}

func (d *Drift) countNew(before, after float64) {
	if math.IsNaN(after) && !math.IsNaN(before) {
		d.NewNaNs++
	} else if math.IsInf(after, 0) && !math.IsInf(before, 0) {
		d.NewInfs++
	}
}

// addAll takes in runs of equally many numbers, whose types may differ.
func (d *Drift) addAll(before, after []byte, from, to numbers.Type, sameType bool) {
	for ; len(after) > 0; before, after = before[from.Size:], after[to.Size:] {
		x, y := from.Decode(before), to.Decode(after)
		if sameType {
			d.add(x, y, !bytes.Equal(before[:from.Size], after[:to.Size]))
		} else {
			d.add(x, y, x != y && (!math.IsNaN(x) || !math.IsNaN(y)))
		}
	}
}

func (d *Drift) addUnchanged(data []byte, t numbers.Type) {
	d.Values += int64(len(data) / t.Size)
	for ; len(data) > 0; data = data[t.Size:] {
		if x := t.Decode(data); numbers.IsFinite(x) {
			d.oldSquares += x * x
		}
	}
}

func (d *Drift) finish() {
	if relative := math.Sqrt(d.changeSquares / d.oldSquares); numbers.IsFinite(relative) && numbers.IsFinite(d.oldSquares) {
		d.Relative = &relative
	}
}
