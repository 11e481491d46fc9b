package disk

import (
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// scratchFS gives Pebble the disk for its tables, and memory for its other files. Pebble
// ends the process if it cannot write those, and nothing needs them after a restart.
type scratchFS struct {
	vfs.FS
	disk vfs.FS
}

func (s *scratchFS) holding(name string) vfs.FS {
	if strings.HasSuffix(name, ".sst") {
		return s.disk
	}
	return s.FS
}

func (s *scratchFS) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	file, err := s.holding(name).Create(name, category)
	if err != nil {
		return nil, err
	}
	return unsyncedFile{file}, nil
}

func (s *scratchFS) Open(name string, options ...vfs.OpenOption) (vfs.File, error) {
	return s.holding(name).Open(name, options...)
}

func (s *scratchFS) Link(from, to string) error             { return s.holding(from).Link(from, to) }
func (s *scratchFS) Remove(name string) error               { return s.holding(name).Remove(name) }
func (s *scratchFS) Stat(name string) (vfs.FileInfo, error) { return s.holding(name).Stat(name) }

func (s *scratchFS) GetDiskUsage(path string) (vfs.DiskUsage, error) {
	return s.disk.GetDiskUsage(path)
}

type unsyncedFile struct{ vfs.File }

func (unsyncedFile) Sync() error                { return nil }
func (unsyncedFile) SyncData() error            { return nil }
func (unsyncedFile) SyncTo(int64) (bool, error) { return false, nil }
