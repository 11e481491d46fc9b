package ps

import (
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/internal/rowrule"
)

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
	if !rowrule.IsFinite(value) {
		return fmt.Errorf("%s is %v, want a finite number", name, value)
	}
	return nil
}

func checkNonNegative(name string, value float32) error {
	if !rowrule.IsFinite(value) || value < 0 {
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

// checkEpsilon checks a setting that keeps a divisor from being zero.
func checkEpsilon(name string, value float32) error {
	if value == Zero {
		return fmt.Errorf("%s is 0, which makes the step for a gradient of 0 be 0/0; want more than 0", name)
	}
	return checkNonNegative(name, value)
}
