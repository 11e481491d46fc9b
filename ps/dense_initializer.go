package ps

import (
	"fmt"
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
