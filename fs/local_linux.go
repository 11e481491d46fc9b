package fs

import (
	"errors"
	"fmt"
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

// canSyncFilesystem reports whether syncFilesystem is as good as a sync of each file.
// Network and FUSE mounts may not pass it on, and before Linux 5.17 it can lose errors.
func canSyncFilesystem(dir *os.File) bool {
	var system unix.Utsname
	var disk unix.Statfs_t
	if unix.Uname(&system) != nil || unix.Fstatfs(int(dir.Fd()), &disk) != nil {
		return false
	}
	var major, minor int
	_, _ = fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor) // or it counts as old
	switch uint32(disk.Type) {
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.TMPFS_MAGIC:
		return major > 5 || major == 5 && minor >= 17
	}
	return false
}

// syncFilesystem fails if any write to dir's filesystem has failed since dir was opened.
func syncFilesystem(dir *os.File) error {
	if err := unix.Syncfs(int(dir.Fd())); err != nil {
		return &os.PathError{Op: "sync the filesystem of", Path: dir.Name(), Err: err}
	}
	return nil
}
