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
	case <-time.After(d):
	}
	Yield(ctx, "")
	return context.Cause(ctx)
}

// For blocks until done is closed or ctx ends. If both have happened it returns nil.
func For(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
	case <-ctx.Done():
	}
	Yield(ctx, "")
	if IsClosed(done) {
		return nil
	}
	return context.Cause(ctx)
}

type yieldKey struct{}

// WithYield returns a context under which every [Yield] calls hook. A simulation blocks
// there, and so decides the order of goroutines that wake together.
func WithYield(ctx context.Context, hook func(key string)) context.Context {
	return context.WithValue(ctx, yieldKey{}, hook)
}

// Yield marks a point from which a goroutine may race with others of its process. It does nothing
// outside a simulation. key tells apart the goroutines that come here by the same calls.
func Yield(ctx context.Context, key string) {
	if hook, ok := ctx.Value(yieldKey{}).(func(string)); ok {
		hook(key)
	}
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
