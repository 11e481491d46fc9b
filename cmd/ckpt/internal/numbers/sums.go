package numbers

import (
	"math"

	"github.com/ckpt/ckpt/internal/mem"
)

// IsWideFloat reports whether a dtype is a float of 16 bits or more, which Sums takes.
func IsWideFloat(dtype string) bool {
	return dtype == "F16" || dtype == "BF16" || dtype == "F32" || dtype == "F64"
}

// Sums adds up runs of floats, element by element, in a wider type than theirs: float64, or
// a pair of float64 for F64.
type Sums struct {
	high, low []float64
}

// NewSums has room for count elements.
func NewSums(count int64) *Sums { return &Sums{high: make([]float64, count)} }

// Clear makes all sums negative zero, to which adding a number gives that very number.
func (s *Sums) Clear() {
	negativeZero := math.Copysign(0, -1)
	for i := range s.high {
		s.high[i] = negativeZero
	}
	clear(s.low)
}

// Add adds the floats in data to the sums from position at on. data must be aligned for them.
func (s *Sums) Add(at int64, dtype string, data []byte) {
	sums := s.high[at:]
	switch dtype {
	case "F16":
		for i, h := range mem.Values[uint16](data) {
			sums[i] += fromFloat16(h)
		}
	case "BF16":
		for i, h := range mem.Values[uint16](data) {
			sums[i] += float64(math.Float32frombits(uint32(h) << 16))
		}
	case "F32":
		for i, x := range mem.Values[float32](data) {
			sums[i] += float64(x)
		}
	default:
		s.addExactly(at, mem.Values[float64](data))
	}
}

// addExactly keeps in low what each addition rounds away.
func (s *Sums) addExactly(at int64, values []float64) {
	if s.low == nil {
		s.low = make([]float64, len(s.high))
	}
	high, low := s.high[at:], s.low[at:]
	for i, x := range values {
		sum := high[i] + x
		taken := sum - high[i]
		if lost := (high[i] - (sum - taken)) + (x - taken); IsFinite(lost) {
			low[i] += lost
		} else if IsFinite(x) && IsFinite(high[i]) {
			low[i] = math.Inf(1) // the sum has overflowed
		}
		high[i] = sum
	}
}

// Mean fills data with the sums from position at on, each divided by count and rounded once,
// to the nearest. It reports false if a finite one is too large for the dtype.
func (s *Sums) Mean(at int64, count int, dtype string, data []byte) (fits bool) {
	means, n := s.high[at:][:len(data)/Types[dtype].Size], float64(count)
	largest := 0.0 // among the finite
	for i, sum := range means {
		mean := sum / n
		if s.low != nil {
			low := s.low[at+int64(i)]
			if math.IsInf(low, 0) {
				return false
			}
			if low != 0 && IsFinite(mean) {
				mean += (math.FMA(-mean, n, sum) + low) / n
			}
		}
		if size := math.Abs(mean); size > largest && size <= math.MaxFloat64 {
			largest = size
		}
		means[i] = mean
	}
	round(data, dtype, means)
	var probe [1]float64
	round(mem.Bytes(probe[:]), dtype, []float64{largest})
	return IsFinite(Types[dtype].Decode(mem.Bytes(probe[:])))
}

func round(data []byte, dtype string, values []float64) {
	switch dtype {
	case "F16":
		out := mem.Values[uint16](data)
		for i, x := range values {
			out[i] = toFloat16(x)
		}
	case "BF16":
		out := mem.Values[uint16](data)
		for i, x := range values {
			out[i] = toBFloat16(x)
		}
	case "F32":
		out := mem.Values[float32](data)
		for i, x := range values {
			out[i] = float32(x)
		}
	default:
		copy(mem.Values[float64](data), values)
	}
}

// roundMagnitude rounds a float64 to so many bits after the point, ties to even. It returns
// the exponent, less the difference of the biases, and those bits.
func roundMagnitude(x float64, fractionBits, bias uint64) uint64 {
	magnitude, dropped := math.Float64bits(x)&^(1<<63)-(1023-bias)<<52, 52-fractionBits
	return (magnitude + (1<<(dropped-1) - 1) + magnitude>>dropped&1) >> dropped
}

func toFloat16(x float64) uint16  { return toHalf(x, 10, 15, 0x1p-14) }
func toBFloat16(x float64) uint16 { return toHalf(x, 7, 127, 0x1p-126) }

func toHalf(x float64, fractionBits, bias uint64, smallestNormal float64) uint16 {
	sign, infinity := uint16(math.Float64bits(x)>>63)<<15, (2*bias+1)<<fractionBits
	switch size := math.Abs(x); {
	case size >= smallestNormal:
		return sign | uint16(min(roundMagnitude(x, fractionBits, bias), infinity))
	case size < smallestNormal:
		return sign | uint16(math.RoundToEven(size/smallestNormal*float64(uint64(1)<<fractionBits)))
	}
	return sign | uint16(infinity|1<<(fractionBits-1)) // NaN
}

// IsFinite reports whether x is neither NaN nor infinite.
func IsFinite(x float64) bool { return math.Abs(x) <= math.MaxFloat64 }
