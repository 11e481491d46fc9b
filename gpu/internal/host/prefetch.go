package host

import "github.com/ckpt/ckpt/gpu/internal/engine"

// A pass is far larger than the processor's caches, so time goes to waiting for
// memory. Go has no prefetch instruction, but a loop of independent loads with
// no branch to mispredict has the same effect: its misses overlap. These
// functions return what they read and are not inlined, so the loads are kept.

// blockKeys is how many keys' memory is fetched at once.
const blockKeys = 256

//go:noinline
func (p *pass) prefetchBuckets(keys []uint64) (sum uint64) {
	for _, key := range keys {
		sum += p.index[engine.Home(key, len(p.index))].key
	}
	return sum
}

// prefetchRows reads both ends of each row, which often lie in different lines.
// Only a row's owner may call it during a push.
//
//go:noinline
func (p *pass) prefetchRows(rows []uint32) (sum uint32) {
	for _, row := range rows {
		if row != padding {
			start := int(row) * (p.width + 1)
			sum += p.places[start] + p.places[start+p.width]
		}
	}
	return sum
}
