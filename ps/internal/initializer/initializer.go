// Package initializer gives the starting weights of a dense table.
package initializer

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/ckpt/ckpt/internal/rowrule"
)

var initializerArguments = map[string]string{
	"fill_constant":             "VALUE",
	"uniform_random":            "SEED&LOW&HIGH",
	"gaussian_random":           "SEED&MEAN&STD",
	"truncated_gaussian_random": "SEED&MEAN&STD",
}

// Parse returns the function from a position to its weight. ps.Initializer gives the notation.
func Parse(in string) (func(i int) float32, error) {
	text := strings.ToLower(strings.TrimSpace(in))
	if text == "" {
		text = "fill_constant&0"
	}
	fields := strings.Split(text, "&")
	for i := range fields {
		fields[i] = strings.TrimSpace(fields[i])
	}
	kind, fields := fields[0], fields[1:]
	arguments, known := initializerArguments[kind]
	if !known {
		return nil, fmt.Errorf("initializer is %q, want one of %q", kind, slices.Sorted(maps.Keys(initializerArguments)))
	}
	if len(fields) != strings.Count(arguments, "&")+1 {
		return nil, fmt.Errorf("initializer is %q, want %s&%s", in, kind, arguments)
	}
	var seed uint64
	if len(fields) > 1 {
		var err error
		seed, err = strconv.ParseUint(fields[0], 10, 64)
		if err != nil {
			return nil, fmt.Errorf("initializer %q: the seed must be a whole number that is not negative", in)
		}
		fields = fields[1:]
	}
	var numbers [2]float64
	for i, field := range fields {
		number, err := strconv.ParseFloat(field, 32)
		if err != nil || !rowrule.IsFinite(float32(number)) {
			return nil, fmt.Errorf("initializer %q: %q is not a finite number", in, field)
		}
		numbers[i] = number
	}
	weight, err := distribution(kind, seed, numbers[0], numbers[1])
	if err != nil {
		return nil, fmt.Errorf("initializer %q: %w", in, err)
	}
	return weight, nil
}

func distribution(kind string, seed uint64, a, b float64) (func(i int) float32, error) {
	// Strictly between 0 and 1, so that the inverse below is finite.
	unit := func(i int) float64 { return (float64(rowrule.Random(seed, 0, i)>>12) + 0.5) / (1 << 52) }
	switch kind {
	case "fill_constant":
		return func(int) float32 { return float32(a) }, nil
	case "uniform_random":
		if a > b {
			return nil, errors.New("LOW is above HIGH")
		}
		return func(i int) float32 { return float32(a + float64((b-a)*unit(i))) }, nil
	}
	if b < 0 {
		return nil, errors.New("STD is negative")
	}
	if math.Abs(a)+9*b > math.MaxFloat32 { // no draw is further out than that
		return nil, errors.New("its values do not fit a float32")
	}
	mass := 1.0
	if kind == "truncated_gaussian_random" {
		mass = 0.9544997361036416 // within two standard deviations
	}
	return func(i int) float32 {
		return float32(a + float64(b*math.Sqrt2*math.Erfinv(mass*(2*unit(i)-1))))
	}, nil
}
