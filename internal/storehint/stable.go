package storehint

import (
	"context"

	"github.com/ckpt/ckpt/internal/mem"
)

type stableKey struct{}

// WithStable promises a Create that bytes within regions, once written to it, stay as they are
// until it returns. The driver may then keep them instead of a copy. It goes by their address,
// so a wrapper that writes other bytes from a buffer of its own is safe.
func WithStable(ctx context.Context, regions [][]byte) context.Context {
	return context.WithValue(ctx, stableKey{}, regions)
}

// Stable returns the memory that WithStable has promised, if any.
func Stable(ctx context.Context) mem.Set {
	regions, _ := ctx.Value(stableKey{}).([][]byte)
	return mem.NewSet(regions)
}
