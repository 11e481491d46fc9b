// Package disk lets a sparse table keep its cold rows in a local folder:
//
//	config := ps.SparseConfig{Dim: 16, Memory: 512 << 20, Disk: disk.Folder("/scratch/rows")}
//
// Rows have one size and a hash for a key, and need not outlive the process. So the store is far
// simpler than a general one: sorted runs in one file, with their indexes in memory.
package disk

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/ps/internal/tiered"
)

// A Folder is scratch space, which any number of tables and processes may share. It is
// created if need be. Nothing in it is synced, and nothing outlives the table: what a killed
// process left is deleted by the next.
//
// Loads, shrinks and ageing write a second copy of the table, and an open snapshot holds on to
// old rows. Freed room is reused, and the next second copy returns it to the disk.
type Folder string

// Open implements ps.Disk.
func (f Folder) Open(cacheBytes int64) (tiered.Cold, error) {
	return f.open(cacheBytes, func(rows file) file { return rows })
}

func (f Folder) open(cacheBytes int64, wrap func(file) file) (tiered.Cold, error) {
	dir, err := f.claimSubfolder()
	if err != nil {
		return nil, f.describe(err)
	}
	rows, err := os.Create(filepath.Join(dir.Name(), "rows"))
	if err != nil {
		removeSubfolder(dir)
		return nil, f.describe(err)
	}
	adviseRandom(rows)
	return newDatabase(f, dir, wrap(rows), cacheBytes), nil
}

const subfolderPrefix = ".ckpt-rows-"

// claimSubfolder returns a new subfolder, which stays locked until it is closed.
func (f Folder) claimSubfolder() (*os.File, error) {
	path, err := filepath.Abs(string(f))
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(path, 0o777); err != nil {
		return nil, err
	}
	// No one may look for leftovers between the making of a subfolder and its locking.
	parent, err := openLocked(path, 0)
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	names, err := parent.Readdirnames(0)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		if !strings.HasPrefix(name, subfolderPrefix) {
			continue
		}
		leftover, err := openLocked(filepath.Join(path, name), unix.LOCK_NB)
		if err == nil {
			removeSubfolder(leftover)
		}
	}
	dir, err := os.MkdirTemp(path, subfolderPrefix)
	if err != nil {
		return nil, err
	}
	return openLocked(dir, unix.LOCK_NB)
}

func openLocked(dir string, flags int) (*os.File, error) {
	file, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|flags); err != nil {
		file.Close()
		return nil, fmt.Errorf("lock %s: %w", dir, err)
	}
	return file, nil
}

// removeSubfolder leaves what it cannot delete to the next claim.
func removeSubfolder(dir *os.File) {
	_ = os.RemoveAll(dir.Name())
	dir.Close()
}

func (f Folder) describe(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT):
		return fmt.Errorf("%w: rows in %s: %w", rowstore.ErrFull, f, err)
	}
	return fmt.Errorf("rows in %s: %w", f, err)
}
