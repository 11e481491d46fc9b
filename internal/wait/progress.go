package wait

import (
	"context"
	"time"
)

type progressKey struct{}

// WithProgress returns a context under which [NoteProgress] calls hook, in place of any earlier one.
func WithProgress(ctx context.Context, hook func()) context.Context {
	return context.WithValue(ctx, progressKey{}, hook)
}

// WithoutProgress returns a context for work that does not count as progress.
func WithoutProgress(ctx context.Context) context.Context { return WithProgress(ctx, func() {}) }

// NoteProgress tells whoever waits for this work that it has moved bytes, and so is not stuck.
func NoteProgress(ctx context.Context) {
	if hook, ok := ctx.Value(progressKey{}).(func()); ok {
		hook()
	}
}

// Working notes progress until done is called. It is for a call that cannot be interrupted
// and tells nothing meanwhile, such as the sync of a large file.
func Working(ctx context.Context) (done func()) {
	working, done := context.WithCancel(ctx)
	go func() {
		for {
			select {
			case <-working.Done():
				return
			case <-time.After(time.Second):
				NoteProgress(ctx)
			}
		}
	}()
	return done
}
