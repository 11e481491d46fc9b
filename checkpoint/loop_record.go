package checkpoint

import (
	"errors"
	"sync"
	"time"

	"github.com/ckpt/ckpt/internal/journal"
)

// A loopRecord tells the journal how far one run of a Loop has come. It is nil on all ranks but the first.
type loopRecord struct {
	*journal.Recorder
	mu       sync.Mutex
	position journal.Position
}

func (l *Loop) startRecord() *loopRecord {
	if l.saver.writer.Group.Rank > 0 {
		return nil
	}
	now := journal.Point{Step: l.Status.Step, Time: time.Now()}
	r := &loopRecord{position: journal.Position{First: now, Last: now}}
	r.Recorder = journal.NewRecorder(l.ctx, l.saver.store.FS, journal.Options{Position: r.get})
	return r
}

func (r *loopRecord) get() journal.Position {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.position
}

func (r *loopRecord) reach(step int64) {
	if r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.position.Last = journal.Point{Step: step, Time: time.Now()}
	}
}

func (r *loopRecord) save(step int64, began time.Time, hasStarted bool) {
	if r != nil {
		r.Saved(step, time.Since(began), time.Since(began), hasStarted)
	}
}

func (r *loopRecord) diverge(err error) {
	if r != nil {
		r.FoundUnhealthy(err)
	}
}

func (r *loopRecord) rollBack(to int64) {
	if r != nil {
		last := r.get().Last
		r.RolledBack(last.Step, to, time.Since(last.Time))
		r.reach(to)
	}
}

func (r *loopRecord) end(isComplete bool, err error) {
	if r == nil {
		return
	}
	ending := journal.Left
	switch {
	case errors.Is(err, ErrStopped):
		ending = journal.Stopped
	case err != nil:
		ending = journal.Failed
	case isComplete:
		ending = journal.Finished
	}
	r.mu.Lock()
	r.position.Ending = ending
	r.mu.Unlock()
	r.Close()
}
