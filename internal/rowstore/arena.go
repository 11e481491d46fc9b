package rowstore

import (
	"sync"
	"unsafe"

	"github.com/ckpt/ckpt/internal/mem"
)

const (
	// A store takes this much from the Go heap before it maps memory, so small
	// tables cost no huge page and the race detector sees them.
	heapBytes    = 4 << 20
	mappingBytes = 32 << 20
)

// An arena hands out pages of one size. Rows and indexes share it, so an
// outgrown index is reused for rows. Mapped pages do not count toward the
// collector's growth target, which would otherwise double a table's footprint.
type arena struct {
	pageBytes int

	mu       sync.Mutex
	mappings [][]byte
	unused   []byte // the tail of the newest mapping
	spare    []unsafe.Pointer
	bytes    int64 // of every page ever handed out
}

// take returns a zeroed page.
func (a *arena) take() unsafe.Pointer {
	page, used := a.next()
	if used {
		clear(unsafe.Slice((*byte)(page), a.pageBytes))
	}
	return page
}

func (a *arena) next() (page unsafe.Pointer, used bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if n := len(a.spare); n > 0 {
		page, a.spare = a.spare[n-1], a.spare[:n-1]
		return page, true
	}
	if len(a.unused) == 0 {
		a.unused = a.allocate()
	}
	page, a.unused = unsafe.Pointer(&a.unused[0]), a.unused[a.pageBytes:]
	a.bytes += int64(a.pageBytes)
	return page, false
}

func (a *arena) allocate() []byte {
	if a.bytes >= heapBytes {
		mapping, err := mem.Map(mappingBytes)
		if err == nil {
			a.mappings = append(a.mappings, mapping)
			return mapping
		}
		// The heap may still have room, and reports exhaustion the usual way.
	}
	return make([]byte, a.pageBytes)
}

func (a *arena) giveBack(pages []unsafe.Pointer) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.spare = append(a.spare, pages...)
}

func (a *arena) size() int64 {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.bytes
}

// free unmaps every page. It may be called twice.
func (a *arena) free() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, mapping := range a.mappings {
		mem.Unmap(mapping)
	}
	a.mappings, a.unused, a.spare = nil, nil, nil
}
