package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ckpt/ckpt/internal/incompatible"
)

var (
	// ErrNoCheckpoint means the store answered and holds no such checkpoint.
	ErrNoCheckpoint = errors.New("no checkpoint")
	// ErrCorrupt means stored bytes are missing or wrong. Trouble in reaching
	// them is never reported this way.
	ErrCorrupt = errors.New("checkpoint is damaged")
	// ErrIncompatible means a checkpoint is intact, but has other parts, shapes
	// or a newer format than the loader.
	ErrIncompatible = incompatible.Err
	// ErrFenced means a newer writer has opened the root. It is final.
	ErrFenced = errors.New("fenced by a newer writer")
	// ErrUnknownOutcome means a save may or may not have been committed. Either
	// way the store is sound, and the Saver can go on.
	ErrUnknownOutcome = errors.New("outcome of the commit is unknown")
	// ErrStopped means a Loop was told to stop, and saved before it did.
	ErrStopped = errors.New("stopped by a signal after saving")

	errClosed = errors.New("the saver is closed")
)

func corruptf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrCorrupt, fmt.Sprintf(format, args...))
}

func incompatiblef(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrIncompatible, fmt.Sprintf(format, args...))
}

// linger returns a context that ends a few seconds after ctx does, for short work
// that is better finished than abandoned.
func linger(ctx context.Context) (context.Context, context.CancelFunc) {
	lingering, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(10*time.Second, cancel) })
	return lingering, func() {
		stop()
		cancel()
	}
}

// await blocks until done is closed or ctx ends.
func await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
	case <-ctx.Done():
		if !isClosed(done) {
			return context.Cause(ctx)
		}
	}
	return nil
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
