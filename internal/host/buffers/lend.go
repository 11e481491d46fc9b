package buffers

import (
	"context"
	"sync"

	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/wait"
)

// Hold keeps the buffer from the trainer until release is called. A Capture calls it, while
// the call that began the save is waiting.
func (b *Buffer) Hold() (release func()) {
	released := make(chan struct{})
	b.released = released
	return sync.OnceFunc(func() { close(released) })
}

// Lend hands the buffer, of at least that size, to the trainer once the last save has read it.
func (b *Buffer) Lend(ctx context.Context, size int64) (wire.Lent, error) {
	if b.released != nil {
		if err := wait.For(ctx, b.released); err != nil {
			return wire.Lent{}, err
		}
	}
	fresh, err := b.Grow(size)
	fresh.AllocateAll()
	return wire.Lent{Size: b.Size()}, err
}

// LendIfFree prepares for a later save, unless one is running.
func (b *Buffer) LendIfFree(ctx context.Context, size int64) (wire.Lent, error) {
	if b.released != nil && !wait.IsClosed(b.released) {
		return wire.Lent{}, nil
	}
	return b.Lend(ctx, size)
}
