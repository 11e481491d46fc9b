package client

import (
	"iter"
	"math/bits"
	"sync"

	"github.com/ckpt/ckpt/ps"
)

// A routing is a batch's distinct keys, grouped by server. Within a server they
// keep the order in which they first appear.
type routing struct {
	keys   []uint64
	starts []int   // server i has keys[starts[i]:starts[i+1]]
	places []int32 // for each key of the batch, its index in keys

	// Scratch space, kept to spare the allocations.
	slots   []int32
	firsts  []int32
	servers []int32
	rows    []float32
}

var routings = sync.Pool{New: func() any { return new(routing) }}

// route deduplicates and groups batch. Release the result when done.
func route(batch []uint64, servers int) *routing {
	r := routings.Get().(*routing)
	r.findFirsts(batch)
	r.starts = resize(r.starts, servers+1)
	clear(r.starts)
	r.servers = resize(r.servers, len(batch))
	for i, key := range batch {
		if int(r.firsts[i]) == i {
			server := ps.ServerOf(key, servers)
			r.servers[i] = int32(server)
			r.starts[server+1]++
		}
	}
	// starts[s+1] serves as server s's cursor, and so ends where server s+1 starts.
	total := 0
	for s := range servers {
		r.starts[s+1], total = total, total+r.starts[s+1]
	}
	r.keys, r.places = resize(r.keys, total), resize(r.places, len(batch))
	for i, key := range batch {
		if first := r.firsts[i]; int(first) != i {
			r.places[i] = r.places[first]
			continue
		}
		cursor := &r.starts[r.servers[i]+1]
		r.keys[*cursor], r.places[i] = key, int32(*cursor)
		*cursor++
	}
	return r
}

// findFirsts sets firsts[i] to where batch[i] first appears. A Go map would cost
// more than the server's own lookup.
func (r *routing) findFirsts(batch []uint64) {
	width := bits.Len(uint(2 * len(batch)))
	r.slots, r.firsts = resize(r.slots, 1<<width), resize(r.firsts, len(batch))
	clear(r.slots)
	mask := uint64(len(r.slots) - 1)
	for i, key := range batch {
		high, low := bits.Mul64(key^0x2545f4914f6cdd1d, 0x9e3779b97f4a7c15)
		slot := (high ^ low) * 0x9e3779b97f4a7c15 >> (64 - width)
		for r.slots[slot] != 0 && batch[r.slots[slot]-1] != key {
			slot = (slot + 1) & mask
		}
		if r.slots[slot] == 0 {
			r.slots[slot] = int32(i + 1)
		}
		r.firsts[i] = r.slots[slot] - 1
	}
}

func (r *routing) release() { routings.Put(r) }

// isIdentity reports whether keys is the batch itself.
func (r *routing) isIdentity() bool { return len(r.starts) == 2 && len(r.keys) == len(r.places) }

// isFirst reports whether key i of the batch has not appeared before it.
func (r *routing) isFirst(i int) bool { return int(r.firsts[i]) == i }

// chunks yields the keys from start to end as ranges, each of up to limit keys.
func chunks(start, end, limit int) iter.Seq2[int, int] {
	return func(yield func(from, to int) bool) {
		from := start
		for from < end && yield(from, min(from+limit, end)) {
			from += limit
		}
	}
}

// gather puts the batch's rows in the order of keys. combine folds in a duplicate.
func (r *routing) gather(rows []float32, width int, combine func(into, row []float32)) []float32 {
	gathered := make([]float32, len(r.keys)*width)
	for i, place := range r.places {
		into, row := gathered[int(place)*width:][:width], rows[i*width:][:width]
		if r.isFirst(i) {
			copy(into, row)
		} else {
			combine(into, row)
		}
	}
	return gathered
}

// scatter is the reverse of gather.
func (r *routing) scatter(rows, gathered []float32, width int) {
	for i, place := range r.places {
		copy(rows[i*width:][:width], gathered[int(place)*width:])
	}
}

// copyToRepeats gives each repeat of a key the row of its first appearance. A push may have
// come between the server's reads of the two.
func (r *routing) copyToRepeats(rows []float32, width int) {
	for i, first := range r.firsts {
		if !r.isFirst(i) {
			copy(rows[i*width:][:width], rows[int(first)*width:])
		}
	}
}

// resize returns a slice of length n with arbitrary contents, in s if it fits.
func resize[T any](s []T, n int) []T {
	if cap(s) < n {
		return make([]T, n)
	}
	return s[:n]
}
