package host

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/gpu/internal/engine"
)

func TestKeysThatTheIndexCannotTellApart(t *testing.T) {
	var twins []uint64
	seen, small := map[probe]uint64{}, index{buckets: make([]uint32, engine.Buckets(2))}
	for key := uint64(1); twins == nil; key++ {
		var probes [1]probe
		small.start(probes[:], []uint64{key})
		if twin, found := seen[probes[0]]; found {
			twins = []uint64{twin, key}
		}
		seen[probes[0]] = key
	}
	translate := func(inPass ...uint64) []uint32 {
		p, err := New(engine.Config{}, 1, 0).NewPass([][]uint64{inPass})
		require.NoError(t, err)
		defer func() { require.NoError(t, p.Free()) }()
		rows := make([]uint32, len(twins))
		return rows[:p.(*pass).translate(rows, twins)]
	}
	require.Equal(t, []uint32{0, 1}, translate(twins...))
	require.Equal(t, []uint32{0}, translate(twins[0], 1))
}
