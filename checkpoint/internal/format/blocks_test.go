package format

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/internal/shards"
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
	for index := range shards.Whole(whole).Volume() {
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
		blocks := splitAtRandom(rng, Block{Block: shards.Block{Whole: whole, Box: shards.Whole(whole)}}, 4)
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
	first := halfOf("w", 0, 0)
	second := halfOf("w", 2, 0)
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

func halfOf(name string, offset int64, value byte) Block {
	box := shards.Box{Offset: []int64{offset}, Shape: []int64{2}}
	return Block{shards.Block{Name: name, Type: "F32", Whole: []int64{4}, Box: box}, []byte{value}}
}

// mergeSummaries lets Merge see only the lists that it asks for, and counts those.
func mergeSummaries(held [][]Block) (listed int, err error) {
	receipts := make([]*Manifest, len(held))
	for rank, blocks := range held {
		summary, _ := summarize(blocks)
		receipts[rank] = &Manifest{WorldSize: len(held), Shares: []Share{{Part: "p", Rank: rank, Summary: summary}}}
	}
	for {
		_, err := Merge(receipts)
		asked, isAsking := errors.AsType[NeedBlocks](err)
		if !isAsking {
			return listed, err
		}
		for _, rank := range asked {
			receipts[rank].Shares[0].Blocks = held[rank]
			listed++
		}
	}
}

func TestSummariesDecideAsWholeListsWould(t *testing.T) {
	outcomes := map[bool]int{}
	for seed := range uint64(5000) {
		rng := rand.New(rand.NewPCG(seed, 0))
		held := make([][]Block, 2+rng.IntN(7))
		values := map[string]map[int64]map[byte]bool{}
		for rank := range held {
			for _, name := range []string{"a", "b", "c", "b"}[rng.IntN(8)/6:][:3-rng.IntN(8)/7] {
				block := halfOf(name, 2*int64((rank+rng.IntN(8)/7)%2), byte(rng.IntN(30)/29))
				held[rank] = append(held[rank], block)
				if values[name] == nil {
					values[name] = map[int64]map[byte]bool{0: {}, 2: {}}
				}
				values[name][block.Offset[0]][block.Checksum[0]] = true
			}
		}
		isWhole := true
		for _, halves := range values {
			isWhole = isWhole && len(halves[0]) == 1 && len(halves[2]) == 1
		}
		_, err := mergeSummaries(held)
		require.Equal(t, isWhole, err == nil, "seed %d: %v: %v", seed, held, err)
		outcomes[isWhole]++
	}
	require.Greater(t, min(outcomes[true], outcomes[false]), 1000)
}

func TestOneListIsEnoughForRanksThatAreAlike(t *testing.T) {
	held := make([][]Block, 64)
	for rank := range held {
		held[rank] = []Block{halfOf("a", int64(rank%2*2), 0), halfOf("b", int64(rank%2*2), 1)}
	}
	listed, err := mergeSummaries(held)
	require.NoError(t, err)
	require.Equal(t, 1, listed)

	held[63][1].Checksum = []byte{2}
	listed, err = mergeSummaries(held)
	require.ErrorContains(t, err, `ranks 1 and 63 have different values in "b"`)
	require.Equal(t, 3, listed)
}
