// Package verdict follows the health of a writer's saves, and says what is wrong with a run.
package verdict

import (
	"fmt"
	"sync"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/health"
)

// A Verdict is the health of one checkpoint.
type Verdict struct {
	Number, Step int64
	Health       health.Report
}

// Err returns nil for a healthy checkpoint.
func (v Verdict) Err() error {
	switch {
	case v.Health.Is(health.Diverged):
		return fmt.Errorf("%w by step %d (checkpoint %d): %v", format.ErrDiverged, v.Step, v.Number, v.Health)
	case v.Health.Is(health.Minor):
		return fmt.Errorf("step %d (checkpoint %d) is unhealthy: %v", v.Step, v.Number, v.Health)
	}
	return nil
}

// A History is of the saves since the last load. It is safe for concurrent use.
type History struct {
	mu sync.Mutex
	// resumable is the last that has not diverged, and diverged the first after that. Either may be zero.
	resumable, diverged Verdict
}

// StartFrom takes the checkpoint that was loaded.
func (h *History) StartFrom(loaded Verdict) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.resumable, h.diverged = Verdict{}, Verdict{}
	if !loaded.Health.Is(health.Diverged) {
		h.resumable = loaded
	}
}

// Add takes a save, and reports whether that is worth a warning. A Minor finding is only the first time.
func (h *History) Add(saved Verdict) (isNews bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	isNews = saved.Health.Is(health.Suspect) || h.resumable.Health.IsWayBackFrom(saved.Health)
	if !saved.Health.Is(health.Diverged) {
		h.resumable, h.diverged = saved, Verdict{}
	} else if h.diverged.Number == 0 {
		h.diverged = saved
	}
	return isNews
}

// ResumableStep returns the last step that has not diverged, or 0.
func (h *History) ResumableStep() int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.resumable.Step
}

// Err returns nil unless the last save has diverged.
func (h *History) Err() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.diverged.Number == 0:
		return nil
	case h.resumable.Number == 0:
		return fmt.Errorf("%w; this run has no healthy checkpoint", h.diverged.Err())
	}
	return fmt.Errorf("%w; the last healthy step is %d, and a restart resumes from there", h.diverged.Err(), h.resumable.Step)
}
