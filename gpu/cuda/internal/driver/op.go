package driver

import (
	"cmp"
	"runtime"
	"slices"
	"unsafe"
)

// A Pointer is an address that kernels can use.
type Pointer = uint64

// An Op is a series of calls on one device's stream. After one fails, the rest
// do nothing, except those that free.
type Op struct {
	device *Device
	err    error
}

//go:uintptrescapes
func (op *Op) call(function string, args ...uintptr) {
	if op.err == nil {
		op.err = op.device.driver.call(function, args...)
	}
}

func (op *Op) release(function string, handle uintptr) {
	if handle != 0 {
		op.err = cmp.Or(op.err, op.device.driver.call(function, handle))
	}
}

// Available returns the device's free memory in bytes.
func (op *Op) Available() int64 {
	var free, total int64
	op.call("cuMemGetInfo_v2", uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	return free
}

// Alloc returns uninitialised device memory, or 0 after a failure.
func (op *Op) Alloc(bytes int) Pointer {
	var p Pointer
	op.call("cuMemAlloc_v2", uintptr(unsafe.Pointer(&p)), uintptr(max(bytes, 1)))
	if op.err != nil {
		return 0
	}
	return p
}

// Free frees device memory that no queued work uses. It ignores 0.
func (op *Op) Free(pointers ...Pointer) {
	for _, p := range pointers {
		op.release("cuMemFree_v2", uintptr(p))
	}
}

// AllocPinned returns host memory that every device can use at its [Address],
// or nil after a failure.
func (op *Op) AllocPinned(bytes int) []byte {
	var p *byte
	op.call("cuMemHostAlloc", uintptr(unsafe.Pointer(&p)), uintptr(bytes), hostPortableAndMapped)
	if op.err != nil {
		return nil
	}
	return unsafe.Slice(p, bytes)
}

// FreePinned frees memory from AllocPinned. It ignores nil.
func (op *Op) FreePinned(pinned []byte) {
	op.release("cuMemFreeHost", uintptr(Address(pinned)))
}

// Address returns the address of pinned memory.
func Address(pinned []byte) Pointer {
	return Pointer(uintptr(unsafe.Pointer(unsafe.SliceData(pinned))))
}

// CanUse reports whether kernels on this device may use an address.
func (op *Op) CanUse(address Pointer) bool {
	var mapped Pointer
	if op.err != nil {
		return false
	}
	op.call("cuPointerGetAttribute", uintptr(unsafe.Pointer(&mapped)), attributeDevicePointer, uintptr(address))
	if Is(op.err, invalidValue) {
		op.err = nil
	}
	return mapped == address
}

// HasAccess is CanUse for another device's memory. Peer access does not extend to a pool's
// or to mapped virtual memory, although those have the same address everywhere.
func (op *Op) HasAccess(address Pointer) bool {
	const attributeAccessFlags, readWrite = 16, 3
	if !op.CanUse(address) {
		return false
	}
	var flags uint64
	op.call("cuPointerGetAttribute", uintptr(unsafe.Pointer(&flags)), attributeAccessFlags, uintptr(address))
	if Is(op.err, invalidValue) { // the driver keeps no flags for it, so CanUse has the last word
		op.err = nil
		return true
	}
	return flags == readWrite
}

// Fill queues setting bytes of device memory to value.
func (op *Op) Fill(dst Pointer, value byte, bytes int) {
	if bytes > 0 {
		op.call("cuMemsetD8Async", uintptr(dst), uintptr(value), uintptr(bytes), op.device.stream)
	}
}

// Upload queues a copy to the device. src may change as soon as it returns.
func (op *Op) Upload(dst Pointer, src []byte) {
	transfer := op.device.transfer
	for chunk := range slices.Chunk(src, transferBytes) {
		op.Sync() // an earlier copy may still be reading the transfer buffer
		copy(transfer, chunk)
		op.call("cuMemcpyHtoDAsync_v2", uintptr(dst), uintptr(Address(transfer)), uintptr(len(chunk)), op.device.stream)
		dst += transferBytes
	}
}

// Download waits for queued work and copies from the device.
func (op *Op) Download(dst []byte, src Pointer) {
	transfer := op.device.transfer
	for chunk := range slices.Chunk(dst, transferBytes) {
		op.call("cuMemcpyDtoHAsync_v2", uintptr(Address(transfer)), uintptr(src), uintptr(len(chunk)), op.device.stream)
		op.Sync()
		copy(chunk, transfer)
		src += transferBytes
	}
}

// Sync waits for queued work.
func (op *Op) Sync() {
	op.call("cuStreamSynchronize", op.device.stream)
}

// Mark notes the work queued so far on another stream of this device.
func (op *Op) Mark(stream uintptr) {
	op.call("cuEventRecord", op.device.event, stream)
}

// After holds later work back until the work that peer last marked is done.
func (op *Op) After(peer *Device) {
	op.call("cuStreamWaitEvent", op.device.stream, peer.event, 0)
}

// A Grid is the shape of a launch: X by Y blocks of Threads threads.
type Grid struct{ X, Y, Threads int }

// Launch queues a kernel. Each argument fills one 8-byte cell, of which the
// driver reads as many low bytes as the parameter has.
func (op *Op) Launch(kernel string, grid Grid, args ...uint64) {
	function, found := op.device.kernels[kernel]
	if !found {
		op.call("cuModuleGetFunction", uintptr(unsafe.Pointer(&function)), op.device.module, uintptr(unsafe.Pointer(terminated(kernel))))
		if op.err != nil {
			return
		}
		op.device.kernels[kernel] = function
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(&args[0])
	cells := make([]*uint64, len(args))
	for i := range args {
		cells[i] = &args[i]
	}
	op.call("cuLaunchKernel", function,
		uintptr(grid.X), uintptr(grid.Y), 1, uintptr(grid.Threads), 1, 1,
		0, op.device.stream, uintptr(unsafe.Pointer(&cells[0])), 0)
}
