package mem_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/mem"
)

func TestSetHoldsOnlyWhatLiesWithinARegion(t *testing.T) {
	memory := make([]byte, 12)
	set := mem.NewSet([][]byte{memory[7:10], nil, memory[2:5], memory[2:2]})
	for start := range memory {
		for end := start + 1; end <= len(memory); end++ {
			require.Equal(t, start >= 2 && end <= 5 || start >= 7 && end <= 10, set.Holds(memory[start:end]), "%d to %d", start, end)
		}
	}
	require.False(t, mem.Set{}.Holds(memory))
}
