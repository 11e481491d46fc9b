package gpu

import (
	"math/bits"
	"slices"
	"unsafe"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/internal/prefetch"
)

// blockKeys is how many lookups wait for memory together.
const blockKeys = 256

// shardDistinct drops repeats and padding. Keys stay in order of first
// appearance, which keeps the rows of frequent ones close together.
func shardDistinct(keys []uint64, count int) [][]uint64 {
	return dealDistinct(keys, count, engine.ShardOf)
}

// dealDistinct is shardDistinct for any way of dealing keys.
func dealDistinct(keys []uint64, count int, shardOf func(key uint64, count int) int) [][]uint64 {
	shards := make([][]uint64, count)
	seen, distinct := make(keySet, 4*blockKeys), 0
	for block := range slices.Chunk(keys, blockKeys) {
		if 2*distinct > len(seen) {
			seen = seen.doubled()
		}
		seen.prefetch(block)
		for _, key := range block {
			if key == 0 {
				continue
			}
			isNew := seen.add(key)
			if isNew {
				shard := shardOf(key, count)
				shards[shard] = append(shards[shard], key)
				distinct++
			}
		}
	}
	return shards
}

// A keySet is a linear-probing table of non-zero keys. Unlike a map, it lets the
// cache misses of a block of keys overlap.
type keySet []uint64

// home takes the high bits of the hash, so that doubled writes in order.
func (s keySet) home(key uint64) int {
	at, _ := bits.Mul64(engine.Hash(key), uint64(len(s)))
	return int(at)
}

// slotOf returns where key is, or else belongs.
func (s keySet) slotOf(key uint64) int {
	at := s.home(key)
	for s[at] != key && s[at] != 0 {
		at = (at + 1) & (len(s) - 1)
	}
	return at
}

// add reports whether key is new.
func (s keySet) add(key uint64) bool {
	at := s.slotOf(key)
	isNew := s[at] == 0
	s[at] = key
	return isNew
}

// eachSlot calls fn with the slot of each keys[i] in turn.
func (s keySet) eachSlot(keys []uint64, fn func(i, slot int)) {
	for i, key := range keys {
		if i%blockKeys == 0 {
			s.prefetch(keys[i:min(i+blockKeys, len(keys))])
		}
		fn(i, s.slotOf(key))
	}
}

func (s keySet) prefetch(keys []uint64) {
	for _, key := range keys {
		prefetch.Line(unsafe.Pointer(&s[s.home(key)]))
	}
}

func (s keySet) doubled() keySet {
	larger := make(keySet, 2*len(s))
	for _, key := range s {
		if key != 0 {
			larger.add(key)
		}
	}
	return larger
}
