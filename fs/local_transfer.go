//go:build linux && (amd64 || arm64)

package fs

import (
	"io"
	"os"
	"runtime"
	"syscall"
	"unsafe"
)

// A goroutine keeps its processor during a system call, unless the runtime's monitor happens to
// look, which may be only every 10 ms. A fast disk answers sooner. With few processors, transfers
// and checksums would then take turns, and the disk would stand idle for up to half of the time.
// So direct transfers give up the processor at once, as the runtime's own blocking calls do.
// Go has promised to keep these two functions: https://go.dev/issue/67401.

//go:linkname entersyscallblock runtime.entersyscallblock
func entersyscallblock()

//go:linkname exitsyscall runtime.exitsyscall
func exitsyscall()

// blockingCall must not grow the stack or enter the race detector between its first and last calls.
//
//go:nosplit
//go:norace
func blockingCall(trap, fd uintptr, data unsafe.Pointer, length, offset uintptr) (uintptr, syscall.Errno) {
	entersyscallblock()
	n, _, errno := syscall.RawSyscall6(trap, fd, uintptr(data), length, offset, 0, 0)
	exitsyscall()
	return n, errno
}

// transfer moves all of p, or fails. ended is the error for a call that moves nothing.
func transfer(op string, trap uintptr, file *os.File, p []byte, offset int64, ended error) (done int, _ error) {
	defer runtime.KeepAlive(file)
	for done < len(p) {
		n, errno := blockingCall(trap, file.Fd(), unsafe.Pointer(&p[done]), uintptr(len(p)-done), uintptr(offset)+uintptr(done))
		switch {
		case errno == syscall.EINTR:
		case errno != 0:
			return done, &os.PathError{Op: op, Path: file.Name(), Err: errno}
		case n == 0:
			return done, ended
		default:
			done += int(n)
		}
	}
	return done, nil
}

// readDirect is file.ReadAt for a read that waits for the disk.
func readDirect(file *os.File, p []byte, offset int64) (int, error) {
	return transfer("read", syscall.SYS_PREAD64, file, p, offset, io.EOF)
}

// writeDirect is file.WriteAt for a write that waits for the disk.
func writeDirect(file *os.File, p []byte, offset int64) (int, error) {
	return transfer("write", syscall.SYS_PWRITE64, file, p, offset, io.ErrShortWrite)
}
