package lockstep

import (
	"math/bits"
	"slices"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/ps"
)

// A plan says where each key of this worker's batch goes. A push nearly always repeats the keys
// of the pull before it, and then needs neither a new plan nor to send them again.
type plan struct {
	// isKnown means that the owners hold these keys, and have found them in the pass.
	isKnown bool
	batch   []uint64 // slot after slot
	counts  []int    // in each slot
	places  []place  // for each key of the batch
	owners  []ownerPlan

	firsts []int32 // a hash table of 1 + the position where a key first occurs
}

// A place is a key's owner, and its index among that owner's keys.
type place struct{ owner, index int32 }

const padding = -1 // the owner of key 0

// An ownerPlan has one owner's distinct keys in the order that they first occur, and so by slot.
type ownerPlan struct {
	keys   []uint64
	widths []uint32 // of the widest slot that each occurs in
	counts []int64  // of those that first occur in each slot
}

func resize[T any](s []T, length int) []T { return slices.Grow(s[:0], length)[:length] }

func (p *plan) holds(keys [][]uint64) bool {
	if !p.isKnown {
		return false
	}
	rest := p.batch
	for slot, count := range p.counts {
		if !slices.Equal(keys[slot], rest[:count]) {
			return false
		}
		rest = rest[count:]
	}
	return true
}

func (p *plan) make(keys [][]uint64, slots []engine.Slot, workers int) {
	p.isKnown, p.counts, p.batch = false, engine.Counts(keys), p.batch[:0]
	for _, slot := range keys {
		p.batch = append(p.batch, slot...)
	}
	p.places, p.owners = resize(p.places, len(p.batch)), resize(p.owners, workers)
	for i, o := range p.owners {
		p.owners[i] = ownerPlan{o.keys[:0], o.widths[:0], make([]int64, len(slots))}
	}
	p.firsts = resize(p.firsts, 2<<bits.Len(uint(len(p.batch))))
	clear(p.firsts)
	position := 0
	for slot, count := range p.counts {
		for range count {
			p.places[position] = p.add(position, slot, uint32(slots[slot].Width()))
			position++
		}
	}
}

func (p *plan) add(position, slot int, width uint32) place {
	key := p.batch[position]
	if key == 0 {
		return place{owner: padding}
	}
	mask := uint64(len(p.firsts) - 1)
	at := engine.Hash(key) & mask
	for ; p.firsts[at] != 0; at = (at + 1) & mask {
		if first := p.firsts[at] - 1; p.batch[first] == key {
			known := p.places[first]
			widest := &p.owners[known.owner].widths[known.index]
			*widest = max(*widest, width)
			return known
		}
	}
	p.firsts[at] = int32(position + 1)
	owner := ps.ServerOf(key, len(p.owners))
	o := &p.owners[owner]
	o.keys, o.widths = append(o.keys, key), append(o.widths, width)
	o.counts[slot]++
	return place{int32(owner), int32(len(o.keys) - 1)}
}
