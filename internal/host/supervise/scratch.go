package supervise

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// A scratch is a private folder that is locked while in use. A supervisor that
// is killed cannot clean up, so the next one removes the folders nobody holds.
type scratch struct {
	path string
	lock *os.File
}

func newScratch(parent, prefix string) (*scratch, error) {
	parent, err := filepath.Abs(parent)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(parent, 0o777); err != nil {
		return nil, err
	}
	sweepAbandoned(parent, prefix)

	path, err := os.MkdirTemp(parent, prefix)
	if err != nil {
		return nil, err
	}
	lock, err := os.Create(filepath.Join(path, "unlocked"))
	if err != nil {
		os.Remove(path)
		return nil, err
	}
	// The file gets its name only once it is held. On a filesystem without
	// locks it never does, and the folder is never swept.
	if tryLock(lock) {
		_ = os.Rename(lock.Name(), filepath.Join(path, "lock"))
	}
	return &scratch{path, lock}, nil
}

// newHostScratch is for a parent that hosts share. Locks need not reach across a shared
// filesystem, so each host sweeps only its own folders.
func newHostScratch(parent string) (*scratch, error) {
	host, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	return newScratch(parent, ".ckpt-scratch-"+host+"@")
}

func (s *scratch) remove() {
	s.lock.Close()
	os.RemoveAll(s.path)
}

func sweepAbandoned(parent, prefix string) {
	entries, _ := os.ReadDir(parent) // sweeping is best effort
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), prefix) {
			removeIfAbandoned(filepath.Join(parent, entry.Name()))
		}
	}
}

func removeIfAbandoned(path string) {
	lock, err := os.OpenFile(filepath.Join(path, "lock"), os.O_RDWR, 0)
	if err != nil {
		return
	}
	defer lock.Close()
	if tryLock(lock) {
		os.RemoveAll(path)
	}
}

// isWithin reports whether the absolute path is dir or lies below it.
func isWithin(path, dir string) bool {
	path, pathErr := filepath.EvalSymlinks(path)
	dir, dirErr := filepath.EvalSymlinks(dir)
	rel, err := filepath.Rel(dir, path)
	return errors.Join(pathErr, dirErr, err) == nil && filepath.IsLocal(rel)
}

func tryLock(f *os.File) bool {
	return syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) == nil
}
