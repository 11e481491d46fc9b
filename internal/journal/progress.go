package journal

import (
	"context"
	"sync"
	"time"

	"github.com/ckpt/ckpt/fs"
)

// A Progress records a loop that runs in this process. A nil one records nothing, as on all ranks but the first.
type Progress struct {
	recorder *Recorder
	mu       sync.Mutex
	position Position
}

// StartProgress begins the record of a loop that goes on from step. It must be ended.
func StartProgress(ctx context.Context, fsys fs.FS, step int64) *Progress {
	now := Point{Step: step, Time: time.Now()}
	p := &Progress{position: Position{First: now, Last: now}}
	p.recorder = NewRecorder(ctx, fsys, Options{Position: p.get})
	return p
}

func (p *Progress) get() Position {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.position
}

// Reach takes a step that has just ended.
func (p *Progress) Reach(step int64) {
	if p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.position.Last = Point{Step: step, Time: time.Now()}
	}
}

// Save takes a save that has held up the loop from began until now.
func (p *Progress) Save(step int64, began time.Time, hasStarted bool) {
	if p != nil {
		p.recorder.Saved(step, time.Since(began), time.Since(began), hasStarted)
	}
}

// Diverge takes the divergence that a save has found.
func (p *Progress) Diverge(err error) {
	if p != nil {
		p.recorder.FoundUnhealthy(err)
	}
}

// RollBack takes a rollback that has just been made.
func (p *Progress) RollBack(to int64) {
	if p != nil {
		last := p.get().Last
		p.recorder.RolledBack(last.Step, to, time.Since(last.Time))
		p.Reach(to)
	}
}

// End writes the record a last time.
func (p *Progress) End(ending Ending) {
	if p != nil {
		p.mu.Lock()
		p.position.Ending = ending
		p.mu.Unlock()
		p.recorder.Close()
	}
}
