package agent

import (
	"context"
	"sync"

	"github.com/ckpt/ckpt/internal/wait"
)

// holdMemory is called by a Capture, while the call that began the save is waiting.
func (a *agent) holdMemory() (release func()) {
	released := make(chan struct{})
	a.released = released
	return sync.OnceFunc(func() { close(released) })
}

// lendMemory hands the memory to the trainer once the last save has read it.
func (a *agent) lendMemory(ctx context.Context, size int64) (reply, error) {
	if a.released != nil {
		if err := wait.For(ctx, a.released); err != nil {
			return reply{}, err
		}
	}
	fresh, err := a.memory.grow(size)
	fresh.allocateAll()
	return reply{Size: int64(len(a.memory.data))}, err
}

// reserveMemory prepares for a later save, unless one is running.
func (a *agent) reserveMemory(ctx context.Context, size int64) (reply, error) {
	if a.released != nil && !wait.IsClosed(a.released) {
		return reply{}, nil
	}
	return a.lendMemory(ctx, size)
}
