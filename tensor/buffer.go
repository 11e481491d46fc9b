package tensor

import (
	"runtime"

	"github.com/ckpt/ckpt/internal/mem"
)

// A buffer holds a second copy of a Scope's variables. It lies outside the Go heap,
// which would otherwise grow by as much again.
type buffer struct {
	data    []byte
	cleanup runtime.Cleanup
	keep    bool // worth keeping for the next use
}

// borrow returns a buffer cut into slices as long as those given.
func (s *Scope) borrow(like [][]byte) (*buffer, [][]byte, error) {
	starts := make([]int, len(like))
	size := 0
	for i, data := range like {
		if len(data) >= 16*mem.PageSize {
			size = (size + mem.PageSize - 1) &^ (mem.PageSize - 1)
		}
		starts[i], size = size, size+len(data)
	}
	b := s.spare.Swap(nil)
	if b == nil || len(b.data) < size {
		b.free()
		data, err := mem.Map(size)
		if err != nil {
			return nil, nil, err
		}
		b = &buffer{data: data}
		b.cleanup = runtime.AddCleanup(b, mem.Unmap, data)
	}
	cuts := make([][]byte, len(like))
	for i, data := range like {
		cuts[i] = b.data[starts[i]:][:len(data)]
	}
	return b, cuts, nil
}

func (s *Scope) giveBack(b *buffer) {
	if b.keep {
		b = s.spare.Swap(b)
	}
	b.free()
}

func (b *buffer) free() {
	if b != nil {
		b.cleanup.Stop()
		mem.Unmap(b.data)
		runtime.KeepAlive(b)
	}
}
