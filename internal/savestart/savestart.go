// Package savestart tells a Saver that a save began before its call, in another process.
package savestart

import (
	"context"
	"time"
)

type key struct{}

// With returns a context under which a save counts its duration and stall from began.
func With(ctx context.Context, began time.Time) context.Context {
	return context.WithValue(ctx, key{}, began)
}

// Time returns the time that ctx carries, or else the present.
func Time(ctx context.Context) time.Time {
	if began, ok := ctx.Value(key{}).(time.Time); ok {
		return began
	}
	return time.Now()
}
