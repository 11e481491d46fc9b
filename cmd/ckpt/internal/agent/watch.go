package agent

import (
	"context"
	"iter"

	"github.com/ckpt/ckpt/checkpoint"
)

// watch replies with the next new checkpoint, or with none after the timeout. The
// first request starts the watch, and later ones go on with it.
func (a *agent) watch(ctx context.Context, r *request) (reply, error) {
	if a.nextWatched == nil {
		// Unlike a save, a watch is not worth finishing for a trainer that has gone.
		go func() {
			<-a.link.ended
			a.abort(errTrainerGone)
		}()
		options := checkpoint.WatchOptions{After: r.Number, Interval: r.Interval.duration(), Timeout: r.Timeout.duration()}
		next, stop := iter.Pull2(a.store.Watch(ctx, options))
		a.nextWatched = next
		a.closers = append(a.closers, func() error {
			stop()
			return nil
		})
	}
	info, err, found := a.nextWatched()
	if err != nil || !found {
		return reply{}, err
	}
	return reply{Checkpoint: a.Describe(info)}, nil
}
