package fs

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// setDirect turns direct I/O on or off, and reports whether it could.
func setDirect(file *os.File, on bool) bool {
	flags := 0
	if on {
		flags = unix.O_DIRECT
	}
	_, err := unix.FcntlInt(file.Fd(), unix.F_SETFL, flags)
	return err == nil
}

// preallocate extends an empty file to size, so that writes to it need not take
// turns, and reports whether it could.
func preallocate(file *os.File, size int64) bool {
	err := unix.Fallocate(int(file.Fd()), 0, 0, size)
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		// A failed call may have extended the file part of the way. If that cannot
		// be undone now, claim success so that the writer cuts it when it is done.
		return file.Truncate(0) != nil
	}
	return err == nil
}

// startWriteback starts flushing a range, so the final sync has little left to do.
func startWriteback(file *os.File, offset, length int64) {
	_ = unix.SyncFileRange(int(file.Fd()), offset, length, unix.SYNC_FILE_RANGE_WRITE) // the sync reports errors
}

// isCached reports whether the last page of a range is in the page cache. The
// first may be there only because a header was read.
func isCached(file *os.File, offset, length int64) bool {
	size := os.Getpagesize()
	page, err := unix.Mmap(int(file.Fd()), (offset+length-1)&^int64(size-1), size, unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return false
	}
	defer unix.Munmap(page) //nolint:errcheck // it is a valid mapping
	var state byte
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&page[0])), uintptr(size), uintptr(unsafe.Pointer(&state)))
	return errno == 0 && state&1 != 0
}
