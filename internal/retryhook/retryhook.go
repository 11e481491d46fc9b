// Package retryhook carries a function and a logger from the caller of a store down to its retries.
package retryhook

import (
	"context"
	"log/slog"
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

type loggerKey struct{}

// WithLogger returns a context under which retries are logged. With a nil logger it returns ctx.
func WithLogger(ctx context.Context, logger *slog.Logger) context.Context {
	if logger == nil {
		return ctx
	}
	return context.WithValue(ctx, loggerKey{}, logger)
}

// Logger returns the logger of ctx, or nil.
func Logger(ctx context.Context) *slog.Logger {
	logger, _ := ctx.Value(loggerKey{}).(*slog.Logger)
	return logger
}
