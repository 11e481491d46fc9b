package agent

import (
	"context"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ckpt/ckpt/internal/wait"
)

const (
	hugePageSize = 2 << 20
	maxMemory    = 1 << 44
)

// A memory is the nameless file that the agent and the trainer both map. It only
// grows, and the system frees it when both have gone.
type memory struct {
	file *os.File
	data []byte
	// reserved is the address range that holds data.
	reserved []byte
}

func newMemory() (*memory, error) {
	file, err := createMemoryFile()
	if err != nil {
		return nil, fmt.Errorf("create shared memory: %w", err)
	}
	return &memory{file: file}, nil
}

// grow moves data, so nothing may be using it. It also allocates the new pages,
// which is far slower when left to the first copy.
func (m *memory) grow(size int64) error {
	if size < 0 || size > maxMemory {
		return usagef("cannot share %d bytes of memory", size)
	}
	old := len(m.data)
	if size <= int64(old) {
		return nil
	}
	size = (size + hugePageSize - 1) &^ (hugePageSize - 1)
	if total := physicalMemory(); size > total {
		return fmt.Errorf("the state takes %d bytes, and the machine has %d", size, total)
	}
	if err := m.remap(int(size)); err != nil {
		return fmt.Errorf("share %d bytes of memory: %w", size, err)
	}
	allocateInParallel(m.data[old:])
	return nil
}

// remap starts the mapping on a huge page, or it could not be made of them.
func (m *memory) remap(size int) error {
	if err := m.file.Truncate(int64(size)); err != nil {
		return err
	}
	reserved, err := unix.Mmap(-1, 0, size+hugePageSize, unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return err
	}
	skip := int(-uintptr(unsafe.Pointer(&reserved[0])) % hugePageSize)
	data := reserved[skip : skip+size : skip+size]
	_, err = unix.MmapPtr(int(m.file.Fd()), 0, unsafe.Pointer(&data[0]), uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED)
	if err != nil {
		_ = unix.Munmap(reserved)
		return err
	}
	m.unmap()
	m.data, m.reserved = data, reserved
	return nil
}

func allocateInParallel(data []byte) {
	const workers = 4
	var next atomic.Int64
	var group sync.WaitGroup
	for range workers {
		group.Go(func() {
			for end := next.Add(hugePageSize); end <= int64(len(data)); end = next.Add(hugePageSize) {
				allocate(data[end-hugePageSize : end])
			}
		})
	}
	group.Wait()
}

// offsetOf returns where p starts, if it was cut from data with its capacity intact.
func (m *memory) offsetOf(p []byte) (offset int, ok bool) {
	offset = len(m.data) - cap(p)
	return offset, len(p) > 0 && offset >= 0 && &m.data[offset] == &p[0]
}

func (m *memory) unmap() {
	if m.reserved != nil {
		_ = unix.Munmap(m.reserved) // fails only for a slice that Mmap did not return
	}
}

func (m *memory) close() {
	m.unmap()
	m.file.Close()
}

// holdMemory is called by a Capture, while the call that began the save is waiting.
func (a *agent) holdMemory() (release func()) {
	released := make(chan struct{})
	a.released = released
	return sync.OnceFunc(func() { close(released) })
}

// lendMemory hands the memory to the trainer once the last save has read it.
func (a *agent) lendMemory(ctx context.Context, size int64) (reply, error) {
	if a.released != nil {
		if err := wait.For(ctx, a.released); err != nil {
			return reply{}, err
		}
	}
	err := a.memory.grow(size)
	return reply{Size: int64(len(a.memory.data))}, err
}

// reserveMemory prepares for a later save, unless one is running.
func (a *agent) reserveMemory(size int64) (r reply, err error) {
	if a.released == nil || wait.IsClosed(a.released) {
		err = a.memory.grow(size)
	}
	return reply{Size: int64(len(a.memory.data))}, err
}
