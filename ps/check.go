package ps

import (
	"fmt"
	"math"
	"slices"
)

func isFinite(x float32) bool {
	const exponent = 0xff << 23
	return math.Float32bits(x)&exponent != exponent
}

// firstNonFinite returns the position of the first NaN or infinity, or -1.
func firstNonFinite(values []float32) int {
	return slices.IndexFunc(values, func(x float32) bool { return !isFinite(x) })
}

func checkWidth(what string, keys []uint64, values []float32, width int) error {
	if len(values) != len(keys)*width {
		return fmt.Errorf("%s: got %d floats for %d keys, want %d for each", what, len(values), len(keys), width)
	}
	return nil
}

// checkValues checks that there are width finite values for each key.
func checkValues(what string, keys []uint64, values []float32, width int) error {
	if err := checkWidth(what, keys, values, width); err != nil {
		return err
	}
	if i := firstNonFinite(values); i >= 0 {
		return fmt.Errorf("%s: value %d of key %d is %v, not finite", what, i%width, keys[i/width], values[i])
	}
	return nil
}

func checkOneOf[T ~string](name string, value T, known ...T) error {
	if !slices.Contains(known, value) {
		return fmt.Errorf("%s is %q, want one of %q", name, value, known)
	}
	return nil
}

// checkRange checks that a setting lies between low and high, inclusive.
func checkRange[T int | float32](name string, value, low, high T) error {
	if value >= low && value <= high {
		return nil
	}
	return fmt.Errorf("%s is %v, want %v to %v", name, value, low, high)
}

func checkFinite(name string, value float32) error {
	if !isFinite(value) {
		return fmt.Errorf("%s is %v, want a finite number", name, value)
	}
	return nil
}

func checkNonNegative(name string, value float32) error {
	if !isFinite(value) || value < 0 {
		return fmt.Errorf("%s is %v, want a finite number that is not negative", name, value)
	}
	return nil
}

// checkDecay checks the decay of a moving average, which must be able to move.
func checkDecay(name string, value float32) error {
	if value >= 0 && value < 1 {
		return nil
	}
	return fmt.Errorf("%s is %v, want at least 0 and less than 1", name, value)
}
