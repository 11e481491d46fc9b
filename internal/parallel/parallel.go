// Package parallel runs a bounded number of tasks at once.
package parallel

import (
	"context"

	"golang.org/x/sync/errgroup"
)

// Requests returns how many of count small requests to a store should be in flight at
// once. It grows with count, so that thousands take about as long as a hundred do.
func Requests(count int) int { return min(max(count/8, 12), 256) }

// Each calls work for each index below count, at most limit at a time. It starts no
// more after the first error, and returns that once the running calls have ended.
func Each(ctx context.Context, limit, count int, work func(ctx context.Context, i int) error) error {
	if count == 1 {
		return work(ctx, 0)
	}
	workers, workCtx := errgroup.WithContext(ctx)
	workers.SetLimit(limit)
	for i := range count {
		if workCtx.Err() != nil {
			workers.Go(func() error { return context.Cause(workCtx) })
			break
		}
		workers.Go(func() error { return work(workCtx, i) })
	}
	return workers.Wait()
}
