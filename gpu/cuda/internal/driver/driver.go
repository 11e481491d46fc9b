// Package driver calls NVIDIA's CUDA driver, which it loads at run time.
package driver

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// Library is the name under which the driver is installed.
const Library = "libcuda.so.1"

// symbols lists every function used. Where a _v2 exists, the plain name is the
// old interface with 32-bit sizes.
var symbols = [...]string{
	"cuInit", "cuGetErrorString",
	"cuDeviceGetCount", "cuDeviceGet", "cuDeviceGetAttribute", "cuDeviceCanAccessPeer",
	"cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRelease_v2",
	"cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuCtxEnablePeerAccess",
	"cuModuleLoadData", "cuModuleUnload", "cuModuleGetFunction", "cuLaunchKernel",
	"cuMemGetInfo_v2", "cuMemAlloc_v2", "cuMemFree_v2", "cuMemHostAlloc", "cuMemFreeHost",
	"cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuMemsetD8Async", "cuPointerGetAttribute",
	"cuStreamCreate", "cuStreamDestroy_v2", "cuStreamSynchronize", "cuStreamWaitEvent",
	"cuEventCreate", "cuEventDestroy_v2", "cuEventRecord",
}

// Values of CUresult that callers act on.
const (
	invalidValue       = 1
	OutOfMemory        = 2
	peerAlreadyEnabled = 704
)

// An Error is a failed driver call.
type Error struct {
	Function string
	Code     int32
	Text     string
}

func (e *Error) Error() string {
	return fmt.Sprintf("%s: %s (CUDA error %d)", e.Function, e.Text, e.Code)
}

// Is reports whether err is a driver error with the given code.
func Is(err error, code int32) bool {
	var e *Error
	return errors.As(err, &e) && e.Code == code
}

// A Driver is the loaded library. It stays loaded until the process ends.
type Driver struct {
	functions map[string]uintptr
}

// Load opens and initialises the library.
func Load(library string) (*Driver, error) {
	// The loader keeps the cause of a failure for the thread that called it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	handle, err := purego.Dlopen(library, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return nil, err
	}
	d := &Driver{functions: map[string]uintptr{}}
	for _, name := range symbols {
		d.functions[name], err = purego.Dlsym(handle, name)
		if err != nil {
			return nil, err
		}
	}
	if err := d.call("cuInit", 0); err != nil {
		return nil, err
	}
	return d, nil
}

// Count returns the number of devices.
func (d *Driver) Count() (int, error) {
	var count int32
	err := d.call("cuDeviceGetCount", uintptr(unsafe.Pointer(&count)))
	return int(count), err
}

// call runs a driver function. The directive keeps whatever an argument points
// to alive and in place, provided it is converted in the call expression.
//
//go:uintptrescapes
func (d *Driver) call(function string, args ...uintptr) error {
	result, _, _ := purego.SyscallN(d.functions[function], args...)
	code := int32(result)
	if code == 0 {
		return nil
	}
	var text *byte
	purego.SyscallN(d.functions["cuGetErrorString"], uintptr(code), uintptr(unsafe.Pointer(&text)))
	return &Error{Function: function, Code: code, Text: unix.BytePtrToString(text)}
}
