package buffers

import (
	"context"
	"slices"
	"sync"

	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/wait"
)

// Hold keeps the buffer from the trainer until release is called. A Capture calls it, while
// the call that began the save is waiting.
func (b *Buffer) Hold() (release func()) {
	released := make(chan struct{})
	b.holds = append(slices.DeleteFunc(b.holds, wait.IsClosed), released)
	return sync.OnceFunc(func() { close(released) })
}

// IsHeld reports whether Lend would wait.
func (b *Buffer) IsHeld() bool {
	b.holds = slices.DeleteFunc(b.holds, wait.IsClosed)
	return len(b.holds) > 0
}

// Lend hands the buffer, of at least that size, to the trainer once the last saves have read it.
func (b *Buffer) Lend(ctx context.Context, size int64) (wire.Lent, error) {
	for _, released := range b.holds {
		if err := wait.For(ctx, released); err != nil {
			return wire.Lent{}, err
		}
	}
	fresh, err := b.Grow(size)
	fresh.AllocateAll()
	b.startFill()
	return wire.Lent{Size: b.Size()}, err
}

// Reserve makes the buffer just large enough for a later save of that size, unless one is running.
func (b *Buffer) Reserve(ctx context.Context, size int64) (wire.Lent, error) {
	if b.IsHeld() {
		return wire.Lent{}, nil
	}
	if err := b.shrink(max(size, 0)); err != nil {
		return wire.Lent{}, err
	}
	return b.Lend(ctx, size)
}
