package rowstore

import "math/bits"

// A bitmap is a set of record numbers.
type bitmap []uint64

func (b bitmap) has(id uint32) bool { return int(id/64) < len(b) && b[id/64]&(1<<(id%64)) != 0 }

func (b *bitmap) add(id uint32) {
	if missing := int(id/64) + 1 - len(*b); missing > 0 {
		*b = append(*b, make([]uint64, missing)...)
	}
	(*b)[id/64] |= 1 << (id % 64)
}

func (b bitmap) remove(id uint32) {
	if b.has(id) {
		b[id/64] &^= 1 << (id % 64)
	}
}

// move follows a record that takes another's place.
func (b *bitmap) move(from, to uint32) {
	if b.has(from) {
		b.add(to)
	} else {
		b.remove(to)
	}
	b.remove(from)
}

func (b bitmap) count() (members int64) {
	for _, word := range b {
		members += int64(bits.OnesCount64(word))
	}
	return members
}

func (b bitmap) union(other bitmap) bitmap {
	both := make(bitmap, max(len(b), len(other)))
	copy(both, b)
	for i, word := range other {
		both[i] |= word
	}
	return both
}
