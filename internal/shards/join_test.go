package shards

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func randomBox(rng *rand.Rand, whole []int64) Box {
	box := Whole(slices.Clone(whole))
	for axis, length := range whole {
		box.Offset[axis] = rng.Int64N(length + 1)
		box.Shape[axis] = rng.Int64N(length - box.Offset[axis] + 1)
	}
	return box
}

func joinOneEach(whole []int64, boxes []Box) ([]Array, error) {
	holders, layouts := make([]Holder, len(boxes)), map[string][]Entry{}
	for rank, box := range boxes {
		summary, entries := Summarize([]Block{{"b", "F32", whole, box}, {"a", "F32", whole, box}})
		holders[rank], layouts[summary.Layout] = Holder{rank, summary}, entries
	}
	return Join(holders, layouts)
}

func TestOverlappingAgreesWithBruteForce(t *testing.T) {
	found := 0
	for seed := range uint64(2000) {
		rng := rand.New(rand.NewPCG(seed, 0))
		whole := []int64{9, 5, 7}[:rng.IntN(4)]
		boxes := make([]Box, 1+rng.IntN(30))
		for i := range boxes {
			boxes[i] = randomBox(rng, whole)
		}
		arrays, err := joinOneEach(whole, boxes)
		require.NoError(t, err)
		require.Same(t, arrays[0].Cut, arrays[1].Cut)

		want := randomBox(rng, whole)
		var expected, got []int
		for rank, box := range boxes {
			if box.Intersect(want).Volume() > 0 && slices.IndexFunc(boxes, box.Equal) == rank {
				expected = append(expected, rank)
			}
		}
		for _, piece := range arrays[0].Cut.Overlapping(want) {
			got = append(got, piece.Holder)
		}
		require.ElementsMatch(t, expected, got, "seed %d", seed)
		found += len(got)
	}
	require.Greater(t, found, 1000)
}

func TestJoinRefusesABoxOutsideItsArray(t *testing.T) {
	for _, box := range []Box{{[]int64{3}, []int64{2}}, {[]int64{-1}, []int64{1}}, {nil, []int64{4}}} {
		_, err := joinOneEach([]int64{4}, []Box{box})
		require.ErrorContains(t, err, "outside")
	}
}
