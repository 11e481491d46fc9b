// Package wait joins channels and contexts.
package wait

import (
	"context"
	"time"
)

// Sleep blocks for d, or until ctx ends.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(d):
		return nil
	}
}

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
