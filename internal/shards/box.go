// Package shards describes arrays that are cut up among ranks, in memory that grows as
// the number of ranks plus the number of arrays, and not as their product.
//
// A model has thousands of arrays but few shapes, and arrays of one shape are cut alike.
// So a rank's blocks are told as a [Summary]: the few distinct boxes that it holds, and a
// hash of which array has which. Ranks with the same hash hold the same arrays, and only
// one of them has to list those for [Join].
package shards

import (
	"encoding/binary"
	"iter"
	"math/bits"
	"slices"

	"github.com/zeebo/xxh3"
)

// A Box is a part of an array. Offset and Shape have an entry for each axis.
type Box struct {
	Offset []int64 `json:"offset"`
	Shape  []int64 `json:"shape"`
}

// Whole returns the box that is all of an array.
func Whole(shape []int64) Box { return Box{make([]int64, len(shape)), shape} }

// Volume returns the number of elements.
func (b Box) Volume() int64 {
	elements := int64(1)
	for _, length := range b.Shape {
		elements *= length
	}
	return elements
}

func (b Box) end(axis int) int64 { return b.Offset[axis] + b.Shape[axis] }

// Compare orders boxes by where they start, and then by shape.
func (b Box) Compare(other Box) int {
	if order := slices.Compare(b.Offset, other.Offset); order != 0 {
		return order
	}
	return slices.Compare(b.Shape, other.Shape)
}

// Equal reports whether two boxes are the same.
func (b Box) Equal(other Box) bool { return b.Compare(other) == 0 }

// IsInside reports whether b lies in an array of that shape.
func (b Box) IsInside(whole []int64) bool {
	if len(b.Offset) != len(whole) || len(b.Shape) != len(whole) {
		return false
	}
	for axis, length := range whole {
		if length < 0 || b.Offset[axis] < 0 || b.Shape[axis] < 0 || b.Shape[axis] > length-b.Offset[axis] {
			return false
		}
	}
	return true
}

func (b Box) overlaps(other Box) bool {
	for axis := range b.Shape {
		if max(b.Offset[axis], other.Offset[axis]) >= min(b.end(axis), other.end(axis)) {
			return false
		}
	}
	return true
}

// Intersect returns what two boxes have in common.
func (b Box) Intersect(other Box) Box {
	both := Box{make([]int64, len(b.Shape)), make([]int64, len(b.Shape))}
	for axis := range b.Shape {
		both.Offset[axis] = max(b.Offset[axis], other.Offset[axis])
		both.Shape[axis] = max(0, min(b.end(axis), other.end(axis))-both.Offset[axis])
	}
	return both
}

// Slabs cuts an array, whose elements have so many bits, into consecutive boxes of at most limit bytes.
func Slabs(shape []int64, elementBits, limit int64) iter.Seq[Box] {
	var cut func(b Box, axis int, yield func(Box) bool) bool
	cut = func(b Box, axis int, yield func(Box) bool) bool {
		if b.Volume()*elementBits <= limit*8 {
			return yield(b)
		}
		step := max(1, limit*8/(b.Volume()/b.Shape[axis]*elementBits))
		if step > 4 {
			step &^= 3 // four packed elements end on a byte
		}
		for at := int64(0); at < b.Shape[axis]; at += step {
			part := Box{slices.Clone(b.Offset), slices.Clone(b.Shape)}
			part.Offset[axis], part.Shape[axis] = at, min(step, b.Shape[axis]-at)
			if !cut(part, axis+1, yield) {
				return false
			}
		}
		return true
	}
	return func(yield func(Box) bool) { cut(Whole(shape), 0, yield) }
}

// A Tiling adds up boxes, to tell whether they fill a larger one exactly. It takes time in
// proportion to their number, where comparing them in pairs would take its square.
type Tiling struct {
	// Elements counts an element once for each box that has it.
	Elements int64
	weight   uint64
}

// Add counts b.
func (t *Tiling) Add(b Box) {
	t.Elements += b.Volume()
	t.weight = (t.weight + b.weigh()) % weightModulus
}

// Fills reports whether each element of b, and no other, is in exactly one of the boxes.
func (t *Tiling) Fills(b Box) bool { return t.Elements == b.Volume() && t.weight == b.weigh() }

const weightModulus = 1<<61 - 1 // a prime

// weigh returns a box's volume on axes whose coordinates are replaced by their
// hashes. Weights add up as volumes do, but a gap in one place cannot make up for
// an overlap in another, except by a collision of hashes.
func (b Box) weigh() uint64 {
	weight := uint64(1)
	for axis := range b.Shape {
		side := weightModulus + hashCoordinate(axis, b.end(axis)) - hashCoordinate(axis, b.Offset[axis])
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
