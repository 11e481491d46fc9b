package gpu

import (
	"cmp"
	"fmt"
	"runtime"

	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/gpu/internal/host"
)

// A Backend is where a pass lives: [Host], or the Backend of package gpu/cuda.
type Backend interface {
	// Open is called by [New].
	Open(engine.Config) (engine.Engine, error)
}

// Host is the back end that keeps a pass in main memory.
type Host struct {
	// Threads is the most that work on one batch. The default is GOMAXPROCS.
	// Results do not depend on it.
	Threads int
	// MemoryLimit is the most bytes that a pass's rows and index may take, or 0
	// for no limit.
	MemoryLimit int64
}

// Open implements [Backend].
func (h Host) Open(config engine.Config) (engine.Engine, error) {
	if h.Threads < 0 || h.MemoryLimit < 0 {
		return nil, fmt.Errorf("host back end: Threads (%d) and MemoryLimit (%d) must not be negative", h.Threads, h.MemoryLimit)
	}
	return host.New(config, cmp.Or(h.Threads, runtime.GOMAXPROCS(0)), h.MemoryLimit), nil
}
