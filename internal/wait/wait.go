// Package wait joins channels and contexts.
package wait

import (
	"context"
	"time"
)

// For blocks until done is closed or ctx ends. If both have happened it returns nil.
func For(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
	case <-ctx.Done():
		if !IsClosed(done) {
			return context.Cause(ctx)
		}
	}
	return nil
}

// IsClosed reports whether done is closed, without blocking.
func IsClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// Linger returns a context that ends a few seconds after ctx does, for short work
// that is better finished than abandoned.
func Linger(ctx context.Context) (context.Context, context.CancelFunc) {
	lingering, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(10*time.Second, cancel) })
	return lingering, func() {
		stop()
		cancel()
	}
}
