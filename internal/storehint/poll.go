// Package storehint carries what the caller of a store knows down to its driver, through any
// wrappers in between. A driver may ignore every hint.
package storehint

import "context"

type pollKey struct{}

// WithPoll marks reads of a file that may be yet to come, by a caller that will ask again. A driver
// need not then spend a second request on telling a missing file from a missing bucket.
func WithPoll(ctx context.Context) context.Context { return context.WithValue(ctx, pollKey{}, true) }

// IsPoll reports whether ctx comes from WithPoll.
func IsPoll(ctx context.Context) bool { return ctx.Value(pollKey{}) != nil }
