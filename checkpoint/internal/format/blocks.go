package format

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"github.com/zeebo/xxh3"
)

// A Block is the box of a larger array that one rank saved.
type Block struct {
	Name   string  `json:"name"`
	Type   string  `json:"type"`
	Whole  []int64 `json:"whole"`
	Offset []int64 `json:"offset"`
	Shape  []int64 `json:"shape"`
	// Checksum covers its bytes. It is empty if there is only one rank.
	Checksum []byte `json:"checksum,omitempty"`
}

type rankBlock struct {
	*Block
	rank int
}

// checkBlocks refuses an array that its blocks do not cover, or in which they
// overlap other than as exact replicas.
func (m *Manifest) checkBlocks() error {
	type array struct{ part, name string }
	var arrays []array
	blocksOf := map[array][]rankBlock{}
	for _, share := range m.Shares {
		for i, block := range share.Blocks {
			a := array{share.Part, block.Name}
			if blocksOf[a] == nil {
				arrays = append(arrays, a)
			}
			blocksOf[a] = append(blocksOf[a], rankBlock{&share.Blocks[i], share.Rank})
		}
	}
	for _, a := range arrays {
		distinct, err := dropReplicas(blocksOf[a])
		if err == nil {
			err = checkTiling(distinct)
		}
		if err != nil {
			return fmt.Errorf("the shards of %q in part %q do not make a whole: %w", a.name, a.part, err)
		}
	}
	return nil
}

func dropReplicas(blocks []rankBlock) (distinct []rankBlock, err error) {
	first := blocks[0]
	byBox := make(map[string]rankBlock, len(blocks))
	for _, b := range blocks {
		if b.Type != first.Type || !slices.Equal(b.Whole, first.Whole) {
			return nil, fmt.Errorf("rank %d takes it for %s %v, and rank %d for %s %v", first.rank, first.Type, first.Whole, b.rank, b.Type, b.Whole)
		}
		if !b.isInsideWhole() {
			return nil, fmt.Errorf("rank %d's shard %v at offset %v lies outside %v", b.rank, b.Shape, b.Offset, b.Whole)
		}
		box := fmt.Sprint(b.Offset, b.Shape)
		replica, seen := byBox[box]
		if !seen {
			byBox[box] = b
			distinct = append(distinct, b)
		} else if !bytes.Equal(replica.Checksum, b.Checksum) {
			return nil, fmt.Errorf("ranks %d and %d have different values at offset %v", replica.rank, b.rank, b.Offset)
		}
	}
	return distinct, nil
}

func (b *Block) isInsideWhole() bool {
	if len(b.Offset) != len(b.Whole) || len(b.Shape) != len(b.Whole) {
		return false
	}
	for axis, length := range b.Whole {
		if b.Offset[axis] < 0 || b.Shape[axis] < 0 || b.Shape[axis] > length-b.Offset[axis] {
			return false
		}
	}
	return true
}

// checkTiling takes time in proportion to the number of blocks, where comparing
// them in pairs would take its square.
func checkTiling(blocks []rankBlock) error {
	whole := blocks[0].Whole
	var elements int64
	var weight uint64
	for _, b := range blocks {
		elements += volume(b.Shape)
		weight = (weight + weigh(b.Offset, b.Shape)) % weightModulus
	}
	if elements < volume(whole) {
		return fmt.Errorf("they cover at most %d of the %d elements of %v", elements, volume(whole), whole)
	}
	if weight != weigh(make([]int64, len(whole)), whole) {
		return errors.New("they overlap, and are not exact replicas")
	}
	return nil
}

func volume(shape []int64) int64 {
	elements := int64(1)
	for _, length := range shape {
		elements *= length
	}
	return elements
}

const weightModulus = 1<<61 - 1 // a prime

// weigh returns a box's volume on axes whose coordinates are replaced by their
// hashes. Weights add up as volumes do, but a gap in one place cannot make up for
// an overlap in another, except by a collision of hashes.
func weigh(offset, shape []int64) uint64 {
	weight := uint64(1)
	for axis := range shape {
		side := weightModulus + hashCoordinate(axis, offset[axis]+shape[axis]) - hashCoordinate(axis, offset[axis])
		high, low := bits.Mul64(weight, side)
		weight = bits.Rem64(high, low, weightModulus)
	}
	return weight
}

func hashCoordinate(axis int, at int64) uint64 {
	var encoded [8]byte
	binary.LittleEndian.PutUint64(encoded[:], uint64(at))
	return xxh3.HashSeed(encoded[:], uint64(axis)) % weightModulus
}
