package format

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// splitAtRandom cuts b into boxes that tile it. Some are empty.
func splitAtRandom(rng *rand.Rand, b Block, depth int) []Block {
	if depth == 0 || len(b.Whole) == 0 {
		return []Block{b}
	}
	axis := rng.IntN(len(b.Whole))
	low, high := cloneBlock(b), cloneBlock(b)
	low.Shape[axis] = rng.Int64N(b.Shape[axis] + 1)
	high.Offset[axis] += low.Shape[axis]
	high.Shape[axis] -= low.Shape[axis]
	return append(splitAtRandom(rng, low, depth-1), splitAtRandom(rng, high, rng.IntN(depth))...)
}

func cloneBlock(b Block) Block {
	b.Offset, b.Shape = slices.Clone(b.Offset), slices.Clone(b.Shape)
	return b
}

// isEachElementInOneBox is the slow way to check a tiling.
func isEachElementInOneBox(whole []int64, blocks []Block) bool {
	for index := range volume(whole) {
		boxes := map[string]bool{}
		for _, b := range blocks {
			inside, rest := true, index
			for axis, length := range whole {
				at := rest%length - b.Offset[axis]
				inside, rest = inside && 0 <= at && at < b.Shape[axis], rest/length
			}
			if inside {
				boxes[fmt.Sprint(b.Offset, b.Shape)] = true
			}
		}
		if len(boxes) != 1 {
			return false
		}
	}
	return true
}

func mergeBlocks(blocks ...Block) (*Manifest, error) {
	receipts := make([]*Manifest, len(blocks))
	for rank, b := range blocks {
		receipts[rank] = &Manifest{WorldSize: len(blocks), Shares: []Share{{Part: "p", Rank: rank, Blocks: []Block{b}}}}
	}
	return Merge(receipts)
}

func TestTilingAgreesWithBruteForce(t *testing.T) {
	outcomes := map[bool]int{}
	for seed := range uint64(5000) {
		rng := rand.New(rand.NewPCG(seed, 0))
		whole := make([]int64, rng.IntN(4))
		for axis := range whole {
			whole[axis] = rng.Int64N(6)
		}
		blocks := splitAtRandom(rng, Block{Whole: whole, Offset: make([]int64, len(whole)), Shape: whole}, 4)
		for range rng.IntN(4) {
			i := rng.IntN(len(blocks))
			moved := cloneBlock(blocks[i])
			for axis, length := range whole {
				moved.Offset[axis] = rng.Int64N(length - moved.Shape[axis] + 1)
			}
			switch change := rng.IntN(4); {
			case change == 0:
				blocks = append(blocks, blocks[i])
			case change == 1:
				blocks = append(blocks, moved)
			case change == 2 && len(blocks) > 1:
				blocks = slices.Delete(blocks, i, i+1)
			default:
				blocks[i] = moved
			}
		}
		_, err := mergeBlocks(blocks...)
		require.Equal(t, isEachElementInOneBox(whole, blocks), err == nil, "seed %d: %v: %v", seed, blocks, err)
		outcomes[err == nil]++
	}
	require.Greater(t, min(outcomes[true], outcomes[false]), 250)
}

func TestBlocksMustBelongToOneArray(t *testing.T) {
	first := Block{Type: "F32", Whole: []int64{4}, Offset: []int64{0}, Shape: []int64{2}}
	second := Block{Type: "F32", Whole: []int64{4}, Offset: []int64{2}, Shape: []int64{2}}
	m, err := mergeBlocks(first, second)
	require.NoError(t, err)
	require.Empty(t, m.Shares[0].Blocks, "blocks are only for receipts")

	for _, spoil := range []func(*Block){
		func(b *Block) { b.Type = "I32" },
		func(b *Block) { b.Whole = []int64{5} },
		func(b *Block) { b.Name = "other" },
		func(b *Block) { b.Offset = nil },
		func(b *Block) { b.Offset = []int64{3} },
	} {
		spoiled := second
		spoil(&spoiled)
		_, err := mergeBlocks(first, spoiled)
		require.ErrorIs(t, err, ErrUnfit, "%v", spoiled)
	}
}
