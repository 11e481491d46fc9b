package disk

import (
	"os"

	"golang.org/x/sys/unix"
)

// adviseRandom turns off reading ahead: a lookup needs one page, and a scan asks for whole extents.
func adviseRandom(f *os.File) { _ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_RANDOM) }
