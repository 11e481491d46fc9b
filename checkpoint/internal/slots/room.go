package slots

import (
	"errors"
	"fmt"
	iofs "io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ckpt/ckpt/internal/mem"
)

// ErrNoRoom means that the folder's file system, or the job's memory limit, is too small for the slots.
var ErrNoRoom = errors.New("too little room for saves to memory")

const tmpfsType = 0x01021994

const adviceOnRoom = "give it more (Docker: --shm-size; Kubernetes: an emptyDir with medium Memory), or free what killed jobs have left with `ckpt free-memory`"

// uncheckedGrowth spares a check at every save to a share that grows by a few bytes.
const uncheckedGrowth = 1 << 20

// Reserve checks, for a share that is new or has grown, that two slots fit for it and for every share that has
// asked before on this host. So the last to ask speaks for all, before any has filled its second.
func (f *Folder) Reserve(rank int, size int64) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	p := f.pairOf(rank)
	if p.hasRoom && size <= p.reserved+uncheckedGrowth {
		return nil
	}
	if _, err := MakePrivate(f.options.Dir); err != nil {
		return err
	}
	mine := filepath.Join(f.path, f.ownName("needs", rank, size))
	if err := errors.Join(os.MkdirAll(f.path, 0o700), os.WriteFile(mine, nil, 0o600)); err != nil {
		return f.explainNoRoom(err)
	}
	// What the folder takes is counted on both sides of the look at the free room, as neighbours are filling and freeing it.
	var stat unix.Statfs_t
	used := measure(f.path)
	if err := unix.Statfs(f.path, &stat); err != nil {
		return err
	}
	shares, needed := f.sumNeeds()
	var lack error
	if isInMemory := uint32(stat.Type) == tmpfsType; isInMemory { //nolint:unconvert // its type depends on the system
		lack = mem.CheckRoom(2*needed - measure(f.path))
	}
	room := int64(stat.Bavail)*int64(stat.Bsize) + max(used, measure(f.path)) //nolint:unconvert // likewise
	if stat.Blocks > 0 && 2*needed > room {                                   // a tmpfs without a limit has no blocks
		lack = fmt.Errorf("%s has %d MiB", f.options.Dir, room>>20)
	}
	if lack != nil {
		_ = os.Remove(mine)
		return fmt.Errorf("%w: two slots for each of %d share(s) take %d MiB, and %w; %s", ErrNoRoom, shares, (2*needed-1)>>20+1, lack, adviceOnRoom)
	}
	p.hasRoom, p.reserved = true, size
	return nil
}

func (f *Folder) sumNeeds() (shares int, total int64) {
	entries, _ := os.ReadDir(f.path) // or a write finds out
	largest := map[string]int64{}    // by rank
	for _, entry := range entries {
		need, isNeed := strings.CutPrefix(entry.Name(), f.ownName("needs")+".")
		if isNeed {
			rank, digits, _ := strings.Cut(need, ".")
			size, _ := strconv.ParseInt(digits, 10, 64)
			largest[rank] = max(largest[rank], size)
		}
	}
	for _, size := range largest {
		total += size
	}
	return len(largest), total
}

func (f *Folder) explainNoRoom(err error) error {
	if errors.Is(err, syscall.ENOSPC) {
		return fmt.Errorf("%w: %s is full; %s", ErrNoRoom, f.options.Dir, adviceOnRoom)
	}
	return err
}

// measure returns the bytes below dir.
func measure(dir string) (total int64) {
	walk(dir, func(info iofs.FileInfo) {
		if !info.IsDir() {
			total += info.Size()
		}
	})
	return total
}

// walk passes over what vanishes meanwhile.
func walk(dir string, visit func(iofs.FileInfo)) {
	_ = filepath.Walk(dir, func(_ string, info iofs.FileInfo, err error) error {
		if err == nil {
			visit(info)
		}
		return nil
	})
}
