package convert

import (
	"bytes"
	"encoding/binary"
	"math"
)

// A numberType decodes the little-endian numbers of one dtype.
type numberType struct {
	size   int
	decode func([]byte) float64
}

var le = binary.LittleEndian

var float32Type = numberType{4, func(b []byte) float64 { return float64(math.Float32frombits(le.Uint32(b))) }}

// numberTypes has the dtypes whose values are compared, by safetensors name.
// A complex number counts as its two parts.
var numberTypes = map[string]numberType{
	"BOOL":    {1, func(b []byte) float64 { return float64(b[0]) }},
	"U8":      {1, func(b []byte) float64 { return float64(b[0]) }},
	"I8":      {1, func(b []byte) float64 { return float64(int8(b[0])) }},
	"U16":     {2, func(b []byte) float64 { return float64(le.Uint16(b)) }},
	"I16":     {2, func(b []byte) float64 { return float64(int16(le.Uint16(b))) }},
	"U32":     {4, func(b []byte) float64 { return float64(le.Uint32(b)) }},
	"I32":     {4, func(b []byte) float64 { return float64(int32(le.Uint32(b))) }},
	"U64":     {8, func(b []byte) float64 { return float64(le.Uint64(b)) }},
	"I64":     {8, func(b []byte) float64 { return float64(int64(le.Uint64(b))) }},
	"F8_E4M3": {1, func(b []byte) float64 { return fromE4M3(b[0]) }},
	"F8_E5M2": {1, func(b []byte) float64 { return fromFloat16(uint16(b[0]) << 8) }},
	"F16":     {2, func(b []byte) float64 { return fromFloat16(le.Uint16(b)) }},
	"BF16":    {2, func(b []byte) float64 { return float64(math.Float32frombits(uint32(le.Uint16(b)) << 16)) }},
	"F32":     float32Type,
	"C64":     float32Type,
	"F64":     {8, func(b []byte) float64 { return math.Float64frombits(le.Uint64(b)) }},
}

// fromFloat16 moves the bits into a float32, then corrects the exponent's bias.
func fromFloat16(h uint16) float64 {
	sign, magnitude := uint32(h>>15)<<31, uint32(h&0x7fff)<<13
	if h&0x7c00 == 0x7c00 {
		return float64(math.Float32frombits(sign | magnitude | 0x7f800000))
	}
	return float64(math.Float32frombits(sign|magnitude)) * 0x1p112
}

// fromE4M3 is the same for a format that has one NaN and no infinity.
func fromE4M3(b byte) float64 {
	if b&0x7f == 0x7f {
		return math.NaN()
	}
	return float64(math.Float32frombits(uint32(b>>7)<<31|uint32(b&0x7f)<<20)) * 0x1p120
}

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
	if isFinite(before) {
		d.oldSquares += before * before
	}
	if !changed {
		return false
	}
	d.Changed++
	if !isFinite(before) || !isFinite(after) {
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
func (d *Drift) addAll(before, after []byte, from, to numberType, sameType bool) {
	for ; len(after) > 0; before, after = before[from.size:], after[to.size:] {
		x, y := from.decode(before), to.decode(after)
		if sameType {
			d.add(x, y, !bytes.Equal(before[:from.size], after[:to.size]))
		} else {
			d.add(x, y, x != y && (!math.IsNaN(x) || !math.IsNaN(y)))
		}
	}
}

func (d *Drift) addUnchanged(data []byte, t numberType) {
	d.Values += int64(len(data) / t.size)
	for ; len(data) > 0; data = data[t.size:] {
		if x := t.decode(data); isFinite(x) {
			d.oldSquares += x * x
		}
	}
}

func (d *Drift) finish() {
	if relative := math.Sqrt(d.changeSquares / d.oldSquares); isFinite(relative) && isFinite(d.oldSquares) {
		d.Relative = &relative
	}
}

func isFinite(x float64) bool { return math.Abs(x) <= math.MaxFloat64 }
