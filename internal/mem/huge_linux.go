package mem

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Huge pages make first touches and direct I/O cheaper. Asking for them is only a hint.
const hugePageSize = 2 << 20

func adviseHugeMapping(b []byte) { _ = unix.Madvise(b, unix.MADV_HUGEPAGE) }

// AdviseHugePages asks for huge pages under all of b, which is on the Go heap. The
// range is widened to whole huge pages, or else both its ends would get small ones.
func AdviseHugePages(b []byte) {
	if len(b) >= hugePageSize {
		first := uintptr(unsafe.Pointer(&b[0]))
		start, end := first&^(hugePageSize-1), (first+uintptr(len(b))+hugePageSize-1)&^(hugePageSize-1)
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, start, end-start, unix.MADV_HUGEPAGE)
	}
}
