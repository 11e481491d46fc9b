package rehearse

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
)

// roots gives each root that the trainer writes to a scratch folder, the same in every run.
// Those that it only reads, such as one with pretrained weights, stay the real ones.
type roots struct {
	folder string

	mu           sync.Mutex
	scratch      map[string]string
	read         map[string]bool
	readTooEarly bool
}

func newRoots(folder string) *roots {
	return &roots{folder: folder, scratch: map[string]string{}, read: map[string]bool{}}
}

// place returns "" for the real root.
func (r *roots) place(name string, writes bool) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	if writes && r.scratch[name] == "" {
		r.scratch[name] = filepath.Join(r.folder, fmt.Sprint(len(r.scratch)))
		r.readTooEarly = r.readTooEarly || r.read[name]
	}
	r.read[name] = true
	return r.scratch[name]
}

// wasReadTooEarly reports whether a run has seen the real checkpoints of a root that later runs will not.
func (r *roots) wasReadTooEarly() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.readTooEarly
}

func (r *roots) empty() error { return os.RemoveAll(r.folder) }
