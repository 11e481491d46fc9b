package agent

import (
	"fmt"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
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

// grow moves data, so nothing may be using it.
func (m *memory) grow(size int64) (freshPages, error) {
	if size < 0 || size > maxMemory {
		return freshPages{}, usagef("cannot share %d bytes of memory", size)
	}
	old := len(m.data)
	if size <= int64(old) {
		return freshPages{}, nil
	}
	size = (size + hugePageSize - 1) &^ (hugePageSize - 1)
	if total := physicalMemory(); size > total {
		return freshPages{}, fmt.Errorf("the state takes %d bytes, and the machine has %d", size, total)
	}
	if err := m.remap(int(size)); err != nil {
		return freshPages{}, fmt.Errorf("share %d bytes of memory: %w", size, err)
	}
	return freshPages{m.data[old:], make([]sync.Once, (int(size)-old)/hugePageSize)}, nil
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

// offsetIn returns where p starts in whole, if it was cut from it with its capacity intact.
func offsetIn(whole, p []byte) (offset int, ok bool) {
	offset = len(whole) - cap(p)
	return offset, len(p) > 0 && offset >= 0 && &whole[offset] == &p[0]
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

// freshPages is the end of the memory, just added. Allocating it ahead of its first
// use is far faster than leaving that to page faults.
type freshPages struct {
	data []byte
	once []sync.Once // for each huge page
}

// allocate covers the fresh part of p, which is cut from the memory. It is safe for concurrent use.
func (f freshPages) allocate(p []byte) {
	start := len(f.data) - cap(p)
	for i := max(start, 0) / hugePageSize; len(p) > 0 && i*hugePageSize < start+len(p); i++ {
		f.once[i].Do(func() { allocatePage(f.data[i*hugePageSize:][:hugePageSize]) })
	}
}

func (f freshPages) allocateAll() {
	const workers = 4
	var group sync.WaitGroup
	for i := range workers {
		group.Go(func() { f.allocate(f.data[i*len(f.data)/workers : (i+1)*len(f.data)/workers]) })
	}
	group.Wait()
}
