package hdfs

import (
	"runtime"
	"runtime/metrics"
	"sync/atomic"
)

// collectEvery is how much may be written between two garbage collections.
const collectEvery = 48 << 20

// A garbageLimit keeps a save from doubling the process's memory. The client
// throws away more than two bytes for each that it writes, and the runtime lets
// garbage grow as large as the live heap, which holds the whole model.
type garbageLimit struct {
	written atomic.Int64 // since the last collection
}

// wrote collects garbage when enough has piled up. Weights hold no pointers, so
// that is quick. Where the heap has many, collections are spaced out in step, and
// their total cost stays in proportion to the bytes written.
func (g *garbageLimit) wrote(n int) {
	written := g.written.Add(int64(n))
	if written < collectEvery {
		return
	}
	scanned := []metrics.Sample{{Name: "/gc/scan/total:bytes"}}
	metrics.Read(scanned)
	if uint64(written) < scanned[0].Value.Uint64() {
		return
	}
	wonReset := g.written.CompareAndSwap(written, 0)
	if wonReset {
		runtime.GC()
	}
}
