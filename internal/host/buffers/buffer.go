// Package buffers is the memory through which tensors pass between a trainer and its host.
package buffers

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/mem"
)

const (
	hugePageSize = 2 << 20
	maxMemory    = 1 << 44
)

// A Buffer is a nameless file that the host and the trainer both map. The system
// frees it when both have gone.
type Buffer struct {
	file     *os.File
	fileSize int64
	data     []byte
	// reserved is the address range that holds data.
	reserved []byte
	// Each of holds is closed once a save no longer reads data.
	holds []<-chan struct{}
	fill  atomic.Pointer[Fill]
	// gone is closed once the trainer has.
	gone <-chan struct{}
}

// New returns an empty Buffer.
func New() (*Buffer, error) {
	file, err := createMemoryFile()
	if err != nil {
		return nil, fmt.Errorf("create shared memory: %w", err)
	}
	return &Buffer{file: file}, nil
}

// File is for the trainer to map.
func (b *Buffer) File() *os.File { return b.file }

// Bytes is valid until the buffer changes its size.
func (b *Buffer) Bytes() []byte { return b.data }

// Size is a whole number of huge pages.
func (b *Buffer) Size() int64 { return int64(len(b.data)) }

// Grow moves the bytes, so nothing may be using them.
func (b *Buffer) Grow(size int64) (FreshPages, error) {
	if size < 0 || size > maxMemory {
		return FreshPages{}, wire.Usagef("cannot share %d bytes of memory", size)
	}
	old := len(b.data)
	if size <= int64(old) {
		return FreshPages{}, nil
	}
	size = inHugePages(size)
	if err := mem.CheckRoom(size - int64(old)); err != nil {
		return FreshPages{}, fmt.Errorf("a copy of the state takes %d bytes: %w", size, err)
	}
	if err := b.remap(int(size)); err != nil {
		return FreshPages{}, fmt.Errorf("share %d bytes of memory: %w", size, err)
	}
	return FreshPages{b.data[old:], make([]sync.Once, (int(size)-old)/hugePageSize)}, nil
}

// shrink gives back the memory beyond size. It moves the bytes, so nothing may be using them.
func (b *Buffer) shrink(size int64) error {
	old, size := b.Size(), inHugePages(size)
	if size >= old {
		return nil
	}
	if err := b.remap(int(size)); err != nil {
		return fmt.Errorf("share %d bytes of memory: %w", size, err)
	}
	freePages(b.file, size, old-size)
	return nil
}

func inHugePages(size int64) int64 { return (size + hugePageSize - 1) &^ (hugePageSize - 1) }

// remap starts the mapping on a huge page, or it could not be made of them.
func (b *Buffer) remap(size int) error {
	if size == 0 {
		b.unmap()
		b.data, b.reserved = nil, nil
		return nil
	}
	// The file's length cannot shrink, only the memory behind it.
	b.fileSize = max(b.fileSize, int64(size))
	if err := b.file.Truncate(b.fileSize); err != nil {
		return err
	}
	reserved, err := unix.Mmap(-1, 0, size+hugePageSize, unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return err
	}
	skip := int(-uintptr(unsafe.Pointer(&reserved[0])) % hugePageSize)
	data := reserved[skip : skip+size : skip+size]
	_, err = unix.MmapPtr(int(b.file.Fd()), 0, unsafe.Pointer(&data[0]), uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED)
	if err != nil {
		_ = unix.Munmap(reserved)
		return err
	}
	b.unmap()
	b.data, b.reserved = data, reserved
	return nil
}

// offsetIn returns how far p starts after the start of whole. That may lie outside whole.
func offsetIn(whole, p []byte) int {
	return int(uintptr(unsafe.Pointer(unsafe.SliceData(p))) - uintptr(unsafe.Pointer(unsafe.SliceData(whole))))
}

func (b *Buffer) unmap() {
	if b.reserved != nil {
		_ = unix.Munmap(b.reserved) // fails only for a slice that Mmap did not return
	}
}

// Close frees the host's side of the buffer.
func (b *Buffer) Close() {
	b.unmap()
	b.file.Close()
}

// FreshPages is the end of a buffer, just added. Allocating it ahead of its first
// use is far faster than leaving that to page faults.
type FreshPages struct {
	data []byte
	once []sync.Once // for each huge page
}

// Allocate covers the fresh part of p, which is cut from the buffer. It is safe for concurrent use.
func (f FreshPages) Allocate(p []byte) {
	start := offsetIn(f.data, p)
	for i := max(start, 0) / hugePageSize; len(p) > 0 && i < len(f.once) && i*hugePageSize < start+len(p); i++ {
		f.once[i].Do(func() { allocatePage(f.data[i*hugePageSize:][:hugePageSize]) })
	}
}

// AllocateAll covers what Allocate has not.
func (f FreshPages) AllocateAll() {
	const workers = 4
	var group sync.WaitGroup
	for i := range workers {
		group.Go(func() { f.Allocate(f.data[i*len(f.data)/workers : (i+1)*len(f.data)/workers]) })
	}
	group.Wait()
}
