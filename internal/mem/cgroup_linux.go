package mem

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// CheckRoom fails where taking so much more memory would get the job killed.
func CheckRoom(more int64) error {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil {
		return nil
	}
	unit := int64(info.Unit)
	if total := int64(info.Totalram+info.Totalswap) * unit; more > total {
		return fmt.Errorf("the machine has %d", total)
	}
	return checkCgroups(os.DirFS("/"), more-int64(info.Freeswap)*unit)
}

// A hierarchy says where one version of cgroups keeps a memory limit, and what counts toward it.
type hierarchy struct {
	mount, limitFile string
	// held are the lines of memory.stat for memory that the system cannot simply drop.
	held []string
}

var (
	cgroupsV1 = hierarchy{"sys/fs/cgroup/memory", "memory.limit_in_bytes", []string{"total_rss", "total_shmem"}}
	cgroupsV2 = hierarchy{"sys/fs/cgroup", "memory.max", []string{"anon", "shmem"}}
)

// checkCgroups fails if this process's cgroup, or one above it, has no room for so many more
// bytes. What cannot be read sets no limit.
func checkCgroups(root fs.FS, more int64) error {
	memberships, _ := fs.ReadFile(root, "proc/self/cgroup")
	for line := range strings.Lines(string(memberships)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 {
			continue
		}
		var err error
		if fields[1] == "" {
			err = cgroupsV2.check(root, fields[2], more)
		} else if slices.Contains(strings.Split(fields[1], ","), "memory") {
			err = cgroupsV1.check(root, fields[2], more)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// check goes up to the mount itself, which is all that a container may see of its own group.
func (h hierarchy) check(root fs.FS, group string, more int64) error {
	for group = path.Join("/", group); ; group = path.Dir(group) {
		dir := path.Join(h.mount, group)
		text, _ := fs.ReadFile(root, path.Join(dir, h.limitFile))
		limit, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64) // fails for "max"
		if held := h.heldIn(root, dir); err == nil && more > limit-held {
			return fmt.Errorf("the job's memory limit is %d bytes (/%s/%s), of which %d are in use", limit, dir, h.limitFile, held)
		}
		if group == "/" {
			return nil
		}
	}
}

func (h hierarchy) heldIn(root fs.FS, dir string) (held int64) {
	stat, _ := fs.ReadFile(root, path.Join(dir, "memory.stat"))
	for line := range strings.Lines(string(stat)) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		if bytes, err := strconv.ParseInt(value, 10, 64); err == nil && slices.Contains(h.held, name) {
			held += bytes
		}
	}
	return held
}
