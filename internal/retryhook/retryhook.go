// Package retryhook carries a function from the caller of a store down to its retries.
package retryhook

import (
	"context"
	"time"
)

// A Hook is told of each failure that will be tried again after pause.
type Hook func(pause time.Duration, failure error)

type key struct{}

// With returns a context under which Call reaches hook.
func With(ctx context.Context, hook Hook) context.Context { return context.WithValue(ctx, key{}, hook) }

// Call runs the hook of ctx, if it has one.
func Call(ctx context.Context, pause time.Duration, failure error) {
	if hook, ok := ctx.Value(key{}).(Hook); ok {
		hook(pause, failure)
	}
}
