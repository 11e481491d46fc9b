package driver

import (
	"errors"
	"runtime"
	"unsafe"
)

// Constants of cuda.h.
const (
	attributeMultiprocessors = 16
	attributeDevicePointer   = 3
	streamNonBlocking        = 1
	eventDisableTiming       = 2
	hostPortableAndMapped    = 1 | 2
)

// transferBytes is the size of the pinned buffer that copies pass through.
const transferBytes = 4 << 20

// A Device is one GPU's primary context, the one that the CUDA runtime and
// frameworks use too, with a private stream. It is not safe for concurrent use.
type Device struct {
	Ordinal         int
	Multiprocessors int

	driver   *Driver
	handle   int32
	context  uintptr
	stream   uintptr
	event    uintptr
	module   uintptr
	kernels  map[string]uintptr
	transfer []byte
}

// Open prepares a device for use.
func (d *Driver) Open(ordinal int) (*Device, error) {
	dev := &Device{Ordinal: ordinal, driver: d, kernels: map[string]uintptr{}}
	if err := d.call("cuDeviceGet", uintptr(unsafe.Pointer(&dev.handle)), uintptr(ordinal)); err != nil {
		return nil, err
	}
	if err := d.call("cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&dev.context)), uintptr(dev.handle)); err != nil {
		return nil, err
	}
	var multiprocessors int32
	err := dev.Do(func(op *Op) {
		op.call("cuDeviceGetAttribute", uintptr(unsafe.Pointer(&multiprocessors)), attributeMultiprocessors, uintptr(dev.handle))
		op.call("cuStreamCreate", uintptr(unsafe.Pointer(&dev.stream)), streamNonBlocking)
		op.call("cuEventCreate", uintptr(unsafe.Pointer(&dev.event)), eventDisableTiming)
		dev.transfer = op.AllocPinned(transferBytes)
	})
	if err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	dev.Multiprocessors = int(multiprocessors)
	return dev, nil
}

// Do runs work with the device's context current, and returns the first error
// of the calls it made. Contexts belong to threads, so the goroutine stays on
// its thread, and the thread gets its own context back afterwards.
func (d *Device) Do(work func(*Op)) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := d.driver.call("cuCtxPushCurrent_v2", d.context); err != nil {
		return err
	}
	op := Op{device: d}
	work(&op)
	var popped uintptr
	return errors.Join(op.err, d.driver.call("cuCtxPopCurrent_v2", uintptr(unsafe.Pointer(&popped))))
}

// Stream returns the device's private CUstream.
func (d *Device) Stream() uintptr { return d.stream }

// LoadModule loads the kernels from PTX.
func (d *Device) LoadModule(image string) error {
	return d.Do(func(op *Op) {
		op.call("cuModuleLoadData", uintptr(unsafe.Pointer(&d.module)), uintptr(unsafe.Pointer(terminated(image))))
	})
}

// Reach lets this device's kernels use the memory of peer, and reports whether
// the hardware allows it.
func (d *Device) Reach(peer *Device) (bool, error) {
	if d.context == peer.context {
		return true, nil
	}
	var possible int32
	err := d.Do(func(op *Op) {
		op.call("cuDeviceCanAccessPeer", uintptr(unsafe.Pointer(&possible)), uintptr(d.handle), uintptr(peer.handle))
		if possible != 0 {
			op.call("cuCtxEnablePeerAccess", peer.context, 0)
		}
		if Is(op.err, peerAlreadyEnabled) {
			op.err = nil
		}
	})
	return possible != 0, err
}

// Close frees what Open and LoadModule made.
func (d *Device) Close() error {
	err := d.Do(func(op *Op) {
		op.Sync()
		op.FreePinned(d.transfer)
		op.release("cuModuleUnload", d.module)
		op.release("cuEventDestroy_v2", d.event)
		op.release("cuStreamDestroy_v2", d.stream)
	})
	return errors.Join(err, d.driver.call("cuDevicePrimaryCtxRelease_v2", uintptr(d.handle)))
}

// terminated returns s as a C string.
func terminated(s string) *byte {
	return &append([]byte(s), 0)[0]
}
