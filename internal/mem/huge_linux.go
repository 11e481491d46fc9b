package mem

import "golang.org/x/sys/unix"

// AdviseHugePages asks for page-aligned b to be backed by huge pages, which
// makes first touches and direct I/O cheaper.
func AdviseHugePages(b []byte) {
	_ = unix.Madvise(b, unix.MADV_HUGEPAGE) // only a hint
}
