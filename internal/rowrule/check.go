package rowrule

import (
	"fmt"
	"math"
	"slices"
)

// IsFinite reports whether x is neither NaN nor infinite.
func IsFinite(x float32) bool {
	const exponent = 0xff << 23
	return math.Float32bits(x)&exponent != exponent
}

// FirstNonFinite returns the position of the first NaN or infinity, or -1.
func FirstNonFinite(values []float32) int {
	if IsFinite(Largest(values)) {
		return -1
	}
	return slices.IndexFunc(values, func(x float32) bool { return !IsFinite(x) })
}

// CheckDense checks that there are so many values, all finite.
func CheckDense(what string, values []float32, want int) error {
	if len(values) != want {
		return fmt.Errorf("%s: got %d floats, want %d", what, len(values), want)
	}
	if i := FirstNonFinite(values); i >= 0 {
		return fmt.Errorf("%s: value %d is %v, not finite", what, i, values[i])
	}
	return nil
}

// CheckWidth checks that there are width values for each key.
func CheckWidth(what string, keys []uint64, values []float32, width int) error {
	if len(values) != len(keys)*width {
		return fmt.Errorf("%s: got %d floats for %d keys, want %d for each", what, len(values), len(keys), width)
	}
	return nil
}

// CheckValues checks that there are width finite values for each key.
func CheckValues(what string, keys []uint64, values []float32, width int) error {
	if err := CheckWidth(what, keys, values, width); err != nil {
		return err
	}
	if i := FirstNonFinite(values); i >= 0 {
		return fmt.Errorf("%s: value %d of key %d is %v, not finite", what, i%width, keys[i/width], values[i])
	}
	return nil
}

// CheckRows accepts any whole rows that a table can hold. Those include optimizer
// state that overflowed to infinity under an earlier release.
func (f *Format) CheckRows(what string, keys []uint64, rows []float32) error {
	if f.Geo {
		return CheckValues(what, keys, rows, f.RowWidth)
	}
	if err := CheckWidth(what, keys, rows, f.RowWidth); err != nil {
		return err
	}
	allFinite := IsFinite(Largest(rows))
	for i, key := range keys {
		row := rows[i*f.RowWidth:][:f.RowWidth]
		for j := 0; j < len(row) && !allFinite; j++ {
			if x := row[j]; !IsFinite(x) && (j < f.WeightState || math.IsNaN(float64(x))) {
				return fmt.Errorf("%s: %s of key %d is %v, not finite", what, f.Columns()[j], key, x)
			}
		}
		if dim := row[Dim]; dim < 0 || dim > float32(f.Dim) || dim != float32(int(dim)) {
			return fmt.Errorf("%s: dim of key %d is %v, want a whole number from 0 to %d", what, key, dim, f.Dim)
		}
	}
	return nil
}
