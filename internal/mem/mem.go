// Package mem provides page-aligned memory for direct I/O, fast bulk copies, and
// the module's only casts between slices of numbers and their bytes.
package mem

import (
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// PageSize is the alignment that direct I/O needs of addresses, offsets and lengths.
const PageSize = 4096

// IsAligned reports whether b starts on a page boundary.
func IsAligned(b []byte) bool {
	return uintptr(unsafe.Pointer(unsafe.SliceData(b)))%PageSize == 0
}

// Aligned returns size zeroed, garbage-collected bytes that start on a page boundary.
func Aligned(size int) []byte {
	b := make([]byte, size+PageSize)
	AdviseHugePages(b)
	skip := int(-uintptr(unsafe.Pointer(&b[0])) % PageSize)
	return b[skip : skip+size : skip+size]
}

// Map returns size zeroed, page-aligned bytes outside the Go heap, on huge pages
// where there are any. They do not count toward the collector's growth target,
// and stay until Unmap.
func Map(size int) ([]byte, error) {
	if size == 0 {
		return nil, nil
	}
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes: %w", size, err)
	}
	adviseHugeMapping(b)
	return b, nil
}

// Unmap frees exactly what Map returned.
func Unmap(b []byte) {
	if b != nil {
		_ = unix.Munmap(b) // fails only for a slice that Map did not return
	}
}

// A Move is one copy between slices of equal length.
type Move struct{ To, From []byte }

// Copy performs the moves on all cores.
func Copy(moves []Move) {
	const piece = 4 << 20
	var batches [][]Move
	var batch []Move
	batchSize := 0
	for _, m := range moves {
		for at := 0; at < len(m.From); at += piece {
			end := min(at+piece, len(m.From))
			batch = append(batch, Move{m.To[at:end], m.From[at:end]})
			batchSize += end - at
			if batchSize >= piece {
				batches, batch, batchSize = append(batches, batch), nil, 0
			}
		}
	}
	batches = append(batches, batch)

	var next atomic.Int64
	var workers sync.WaitGroup
	for range min(runtime.GOMAXPROCS(0), len(batches)) {
		workers.Go(func() {
			for i := next.Add(1) - 1; i < int64(len(batches)); i = next.Add(1) - 1 {
				for _, m := range batches[i] {
					copy(m.To, m.From)
				}
			}
		})
	}
	workers.Wait()
}
