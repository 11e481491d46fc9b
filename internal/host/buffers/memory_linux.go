package buffers

import (
	"os"

	"golang.org/x/sys/unix"
)

// createMemoryFile avoids /dev/shm, which holds only 64 MB in a Docker container.
func createMemoryFile() (*os.File, error) {
	fd, err := unix.MemfdCreate("ckpt", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, err
	}
	// A file that shrank under its mapping would crash the host in mid-save.
	_, _ = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK)
	return os.NewFile(uintptr(fd), "shared memory"), nil
}

// allocatePage backs a new range with one huge page, or else with small ones. Huge pages
// are cheaper to map and to hand to the disk. Both calls are only hints.
func allocatePage(page []byte) {
	page[0] = 0 // Linux collapses no range that is empty
	if unix.Madvise(page, unix.MADV_COLLAPSE) != nil {
		_ = unix.Madvise(page, unix.MADV_POPULATE_WRITE)
	}
}

// freePages is only a hint: the range stays valid either way.
func freePages(file *os.File, offset, size int64) {
	_ = unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, size)
}
