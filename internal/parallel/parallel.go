// Package parallel runs a bounded number of tasks at once.
package parallel

import (
	"context"
	"sync/atomic"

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
	// A goroutine for each call would spend more on growing its stack than a small call takes.
	var next atomic.Int64
	for range min(max(limit, 1), count) {
		workers.Go(func() error {
			for i := next.Add(1) - 1; i < int64(count); i = next.Add(1) - 1 {
				if err := context.Cause(workCtx); err != nil {
					return err
				}
				if err := work(workCtx, int(i)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return workers.Wait()
}
