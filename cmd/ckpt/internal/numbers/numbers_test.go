package numbers

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestDecodesNarrowFloats(t *testing.T) {
	for h, want := range map[uint16]float64{0x3c00: 1, 0xc000: -2, 0x7bff: 65504, 0x0001: 0x1p-24, 0xfc00: math.Inf(-1)} {
		require.Equal(t, want, fromFloat16(h))
	}
	for b, want := range map[byte]float64{0x38: 1, 0xfe: -448, 0x01: 0x1p-9} {
		require.Equal(t, want, fromE4M3(b))
	}
	require.True(t, math.IsNaN(fromFloat16(0x7e00)) && math.IsNaN(fromE4M3(0x7f)))
}
