package host

import (
	"math"
	"math/bits"
	"slices"
	"unsafe"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/prefetch"
)

// noRow is the row of padding, and of a key that is not in the pass.
const noRow = math.MaxUint32

// An index is a linear-probing table small enough to stay mostly in cache. A
// bucket holds 1 + a row, or 0 if empty, and in its spare bits some of the key's
// hash. It holds no key, so what it finds must be checked against the record.
type index struct {
	buckets []uint32
	rowMask uint32
}

// A probe is the state of the search for one key.
type probe struct{ at, hash uint32 }

// buildIndex gives keys[i] row i, in buckets that are all zero.
func buildIndex(buckets []uint32, keys []uint64) index {
	x := index{buckets, 1<<bits.Len(uint(len(keys))) - 1}
	var probes [blockKeys]probe
	entry := uint32(1)
	for block := range slices.Chunk(keys, blockKeys) {
		x.start(probes[:], block)
		for _, p := range probes[:len(block)] {
			for buckets[p.at] != 0 {
				x.advance(&p)
			}
			buckets[p.at] = p.hash&^x.rowMask | entry
			entry++
		}
	}
	return x
}

// start begins a probe for each key, and prefetches its bucket.
func (x index) start(probes []probe, keys []uint64) {
	probes = probes[:len(keys)]
	for i, key := range keys {
		hash := engine.Hash(key)
		probes[i] = probe{at: uint32(hash >> 32 * uint64(len(x.buckets)) >> 32), hash: uint32(hash)}
		prefetch.Line(unsafe.Pointer(&x.buckets[probes[i].at]))
	}
}

func (x index) advance(p *probe) {
	p.at++
	if int(p.at) == len(x.buckets) {
		p.at = 0
	}
}

// next returns the next row that may hold the probe's key, or noRow.
func (x index) next(p *probe) uint32 {
	for {
		bucket := x.buckets[p.at]
		x.advance(p)
		if (bucket^p.hash)&^x.rowMask == 0 || bucket == 0 {
			return bucket&x.rowMask - 1
		}
	}
}

// translate finds the rows of a block of keys and leaves their records in cache.
// It returns how many keys come before the first that is not in the pass.
func (p *pass) translate(rows []uint32, keys []uint64) int {
	var probes [blockKeys]probe
	p.index.start(probes[:], keys)
	for i := range rows {
		rows[i] = p.index.next(&probes[i])
	}
	p.prefetch(rows)
	for i, key := range keys {
		for rows[i] != noRow && p.key(rows[i]) != key {
			rows[i] = p.index.next(&probes[i])
		}
		if rows[i] == noRow && key != 0 {
			return i
		}
	}
	return len(keys)
}
