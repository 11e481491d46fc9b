package supervise

import (
	"fmt"
	"sync"
	"time"

	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/journal"
)

// A record is the journal of an attempt that commits folders. Its steps show only in those.
// A Python Saver keeps a record of its own, so this one waits to see what the child is.
type record struct {
	recorder *journal.Recorder
	aborted  <-chan struct{}

	mu       sync.Mutex
	position journal.Position
	isShown  bool
}

// newRecord returns nil on all ranks but the first.
func (k *keeper) newRecord() *record {
	if k.Saving.Ranks.Rank > 0 || k.Store == nil {
		return nil
	}
	now := journal.Point{Step: k.resumed.Status.Step, Time: time.Now()}
	r := &record{aborted: k.aborting.Done(), position: journal.Position{First: now, Last: now}}
	r.recorder = journal.NewRecorder(k.aborting, k.Store, journal.Options{Position: r.get})
	return r
}

func (r *record) get() journal.Position {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.isShown {
		return journal.Position{}
	}
	return r.position
}

func (r *record) commit(step int64, began time.Time, isDurable bool, report health.Report) {
	if r == nil {
		return
	}
	if report.Is(health.Minor) {
		r.recorder.FoundUnhealthy(fmt.Errorf("step %d is unhealthy: %v", step, report))
	}
	r.mu.Lock()
	r.position.Last, r.isShown = journal.Point{Step: step, Time: began}, true
	r.mu.Unlock()
	r.recorder.Saved(step, time.Since(began), time.Since(began), isDurable)
}

// end takes the child's exit code, and whether the root is still one of folders.
func (r *record) end(code int, isStopping, savesFolders bool) {
	if r == nil {
		return
	}
	const firstSignalCode = 129
	ending := journal.Failed
	switch {
	case code == stoppedCode || code == 0 && isStopping:
		ending = journal.Stopped
	case code == 0:
		ending = journal.Finished
	case code >= firstSignalCode:
		ending = journal.Killed
	}
	r.mu.Lock()
	r.position.Ending, r.isShown = ending, r.isShown || savesFolders
	r.mu.Unlock()
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		r.recorder.Close()
	}()
	select {
	case <-closed:
	case <-r.aborted: // a dead store must not use up the time to report a failed upload
	}
}
