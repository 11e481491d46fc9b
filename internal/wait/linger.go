package wait

import (
	"context"
	"time"
)

const (
	lingerTime = time.Second
	briefTime  = 2 * time.Second
)

type lingerKey struct{}

// A lingering context is its own Linger, so that allowances do not add up.
type lingering struct{ context.Context }

func (l lingering) Value(key any) any {
	if key == (lingerKey{}) {
		return l
	}
	return l.Context.Value(key)
}

// WithLinger starts a call that may outlast ctx by one second in all, for short
// work that is better finished than abandoned. That work runs under [Linger].
func WithLinger(ctx context.Context) (_ context.Context, stop func()) {
	longer, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	stopWatching := context.AfterFunc(ctx, func() {
		select {
		case <-time.After(lingerTime):
			cancel(context.Cause(ctx))
		case <-longer.Done():
		}
	})
	return context.WithValue(ctx, lingerKey{}, lingering{longer}), func() {
		stopWatching()
		cancel(nil)
	}
}

// Linger returns the longer context of the nearest [WithLinger], or else ctx.
func Linger(ctx context.Context) context.Context {
	if longer, ok := ctx.Value(lingerKey{}).(lingering); ok {
		return longer
	}
	return ctx
}

// WithTimeout is context.WithTimeout, except that nothing lingers past it.
func WithTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	return lingering{ctx}, cancel
}

// Briefly allows two seconds, for work that is not worth waiting out an outage for.
func Briefly(ctx context.Context) (context.Context, context.CancelFunc) {
	return WithTimeout(Linger(ctx), briefTime)
}
