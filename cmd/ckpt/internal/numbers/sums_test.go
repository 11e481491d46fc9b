package numbers

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/mem"
)

func TestRoundsEveryHalfToTheNearestAndTiesToEven(t *testing.T) {
	for dtype, toBits := range map[string]func(float64) uint16{"F16": toFloat16, "BF16": toBFloat16} {
		value := func(h uint16) float64 { return Types[dtype].Decode(mem.Bytes([]uint16{h})) }
		h := uint16(0)
		for ; IsFinite(value(h + 1)); h++ {
			middle := (value(h) + value(h+1)) / 2
			got := [...]uint16{toBits(value(h)), toBits(-value(h)), toBits(math.Nextafter(middle, 0)), toBits(middle), toBits(math.Nextafter(middle, math.Inf(1)))}
			if want := [...]uint16{h, h | 0x8000, h, h + h&1, h + 1}; got != want {
				t.Fatalf("%s near %g: got %x, want %x", dtype, middle, got, want)
			}
		}
		require.Equal(t, []uint16{h + 1, h + 1}, []uint16{toBits(math.Inf(1)), toBits(1e300)})
		require.True(t, math.IsNaN(value(toBits(math.NaN()))))
	}
}

func mean[T float32 | float64](dtype string, values ...T) (T, bool) {
	sums, out := NewSums(1), make([]T, 1)
	sums.Clear()
	for i := range values {
		sums.Add(0, dtype, mem.Bytes(values[i:i+1]))
	}
	fits := sums.Mean(0, len(values), dtype, mem.Bytes(out))
	return out[0], fits
}

func TestSumsAreWiderThanTheirTerms(t *testing.T) {
	single, _ := mean[float32]("F32", 1<<30, 3, -1<<30)
	require.Equal(t, float32(1), single)
	single, fits := mean[float32]("F32", math.MaxFloat32, math.MaxFloat32)
	require.True(t, fits && single == math.MaxFloat32)
	double, _ := mean[float64]("F64", 1<<60, 3, -1<<60)
	require.Equal(t, 1.0, double)
	double, _ = mean("F64", 0.1, 0.1, 0.1)
	require.Equal(t, 0.1, double)
	double, _ = mean("F64", math.Copysign(0, -1))
	require.True(t, math.Signbit(double))
	double, fits = mean("F64", 1, math.Inf(-1), 0.1)
	require.True(t, fits && math.IsInf(double, -1))
	_, fits = mean("F64", math.MaxFloat64, math.MaxFloat64)
	require.False(t, fits)
}
