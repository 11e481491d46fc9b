package fs

import (
	"slices"
	"sync"
	"sync/atomic"
)

// newEntries lets files that are written at once share the syncs of their folder. Any sync
// that began after a file was made has made its name durable.
type newEntries struct {
	mu      sync.Mutex
	entries []*newEntry
}

// A newEntry is the name of a file that is being written.
type newEntry struct {
	dir      string
	isSynced atomic.Bool
}

// add is for a file that exists by now.
func (n *newEntries) add(dir string) *newEntry {
	n.mu.Lock()
	defer n.mu.Unlock()
	entry := &newEntry{dir: dir}
	n.entries = append(n.entries, entry)
	return entry
}

func (n *newEntries) forget(entry *newEntry) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.entries = slices.DeleteFunc(n.entries, func(other *newEntry) bool { return other == entry })
}

// makeDurable syncs the entry's folder, unless that has been done for another entry.
func (n *newEntries) makeDurable(entry *newEntry, syncDir func(string) error) error {
	if entry.isSynced.Load() {
		return nil
	}
	n.mu.Lock()
	earlier := slices.Clone(n.entries)
	n.mu.Unlock()
	if err := syncDir(entry.dir); err != nil {
		return err
	}
	for _, other := range earlier {
		if other.dir == entry.dir {
			other.isSynced.Store(true)
		}
	}
	return nil
}
