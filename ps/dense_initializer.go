package ps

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

// An Initializer gives a dense table's starting weights, in PaddlePaddle's
// notation:
//
//	fill_constant&VALUE
//	uniform_random&SEED&LOW&HIGH
//	gaussian_random&SEED&MEAN&STD
//	truncated_gaussian_random&SEED&MEAN&STD
//
// The empty one gives zeros. A weight depends only on the initializer and on its
// position in the whole table, so it is the same for any number of servers.
type Initializer string

// Constant starts every weight at value.
func Constant(value float32) Initializer {
	return Initializer(fmt.Sprintf("fill_constant&%v", value))
}

// Uniform draws weights evenly from low to high.
func Uniform(seed uint64, low, high float32) Initializer {
	return Initializer(fmt.Sprintf("uniform_random&%d&%v&%v", seed, low, high))
}

// Gaussian draws weights from a normal distribution.
func Gaussian(seed uint64, mean, std float32) Initializer {
	return Initializer(fmt.Sprintf("gaussian_random&%d&%v&%v", seed, mean, std))
}

// TruncatedGaussian draws weights from the part of a normal distribution that
// lies within two standard deviations of its mean.
func TruncatedGaussian(seed uint64, mean, std float32) Initializer {
	return Initializer(fmt.Sprintf("truncated_gaussian_random&%d&%v&%v", seed, mean, std))
}

var initializerArguments = map[string]string{
	"fill_constant":             "VALUE",
	"uniform_random":            "SEED&LOW&HIGH",
	"gaussian_random":           "SEED&MEAN&STD",
	"truncated_gaussian_random": "SEED&MEAN&STD",
}

// parse returns the function from a position to its weight.
func (in Initializer) parse() (func(i int) float32, error) {
	text := strings.ToLower(strings.TrimSpace(string(in)))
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
		return nil, checkOneOf("initializer", kind, slices.Sorted(maps.Keys(initializerArguments))...)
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
		if err != nil || !isFinite(float32(number)) {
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
