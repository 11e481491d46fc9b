package engine

import (
	"fmt"
	"math"
	"math/bits"

	"github.com/ckpt/ckpt/internal/mem"
)

// Unit is 1.0 in the fixed point in which duplicates are summed. Unlike float
// addition, integer addition gives one result in any order.
const Unit = 1 << 32

// MinShow is the least show in fixed point, 2⁻¹⁹. No sum of gradients divided by it passes
// rowrule.MaxFactor, so AdaGrad's state stays finite.
const MinShow = 1 << 13

// GradientScale turns a pushed gradient into fixed point. Shows and clicks are
// scaled by Unit alone.
func GradientScale(batchSize int) float32 { return float32(batchSize) * Unit }

// Limit is the fixed-point magnitude below which no sum over a batch of that
// many keys can overflow.
func Limit(keys int) float32 { return float32(uint64(1) << (63 - bits.Len(uint(keys)))) }

// Accumulate adds a pushed row to sums. It returns the bits of the largest
// magnitude added, an order in which infinity and NaN come last.
func Accumulate(sums []int64, gradient []float32, scale float32) uint32 {
	const magnitude = 1<<31 - 1
	sums = sums[:len(gradient)]
	show, click := gradient[Show]*Unit, gradient[Click]*Unit
	sums[Show] += int64(show)
	sums[Click] += int64(click)
	largest := max(math.Float32bits(show)&magnitude, math.Float32bits(click)&magnitude)
	for i := Weight; i < len(gradient); i++ {
		scaled := gradient[i] * scale
		sums[i] += int64(scaled)
		largest = max(largest, math.Float32bits(scaled)&magnitude)
	}
	return largest
}

// A Fault is a kind of mistake plus its position among all the keys of a batch.
// Back ends report the smallest, so that they name the same one.
type Fault uint64

// The kinds of Fault, and its absence.
const (
	UnknownKey Fault = iota << 32
	BadValue
	BadShow
	NoFault Fault = math.MaxUint64
)

// Locate returns the slot and index of the fault, given each slot's key count.
func (f Fault) Locate(counts []int) (slot, index int) {
	index = int(uint32(f))
	for index >= counts[slot] {
		index -= counts[slot]
		slot++
	}
	return slot, index
}

// Err describes the fault, which lies at key.
func (f Fault) Err(counts []int, key uint64) error {
	var reason string
	switch f &^ math.MaxUint32 {
	case UnknownKey:
		reason = "is not in this pass"
	case BadShow:
		reason = "has a show that is not positive, or is below 2⁻¹⁹"
	default:
		reason = fmt.Sprintf("has a value that is not finite or, with gradients multiplied by the batch size, not within ±%.0f",
			Limit(Total(counts))/Unit)
	}
	slot, index := f.Locate(counts)
	return KeyError{key, fmt.Sprintf("at keys[%d][%d], %s", slot, index, reason)}
}

// A KeyError is the ErrBadBatch of a Fault.
type KeyError struct {
	Key  uint64
	what string
}

func (e KeyError) Error() string { return fmt.Sprintf("%v: key %d, %s", ErrBadBatch, e.Key, e.what) }
func (e KeyError) Unwrap() error { return ErrBadBatch }

// Counts returns the number of keys in each slot.
func Counts(keys [][]uint64) []int {
	counts := make([]int, len(keys))
	for i := range keys {
		counts[i] = len(keys[i])
	}
	return counts
}

// Total sums counts.
func Total(counts []int) int {
	total := 0
	for _, count := range counts {
		total += count
	}
	return total
}

// Carve returns the start of memory, which must be aligned for T, as count
// values, and the remainder.
func Carve[T any](memory []byte, count int) (values []T, rest []byte) {
	size := count * mem.SizeOf[T]()
	return mem.Values[T](memory[:size]), memory[size:]
}
