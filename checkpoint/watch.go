package checkpoint

import (
	"cmp"
	"context"
	"iter"
	"math"
	"slices"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
	"github.com/ckpt/ckpt/fs"
)

// WatchOptions configure [Store.Watch].
type WatchOptions struct {
	// After leaves out the checkpoints up to this number.
	After int64
	// Interval is the pause between two looks at the store. The default is a second.
	Interval time.Duration
	// Timeout, if set, ends the watch once it has waited so long for a new checkpoint.
	Timeout time.Duration
}

// Watch yields each checkpoint once, in order: those that are there, and then new ones as
// they are committed. It leaves out any that is abandoned or pruned before it is seen. The
// statuses are as they were saved, without annotations.
//
// It waits out an outage with a warning. Any other failure, an outage that lasts to the
// Timeout, and the end of ctx are yielded last. While it keeps up with the writer, a look
// at the store costs the same however many checkpoints the root holds.
func (s Store) Watch(ctx context.Context, options WatchOptions) iter.Seq2[Info, error] {
	return func(yield func(Info, error) bool) {
		ctx, options := s.watchRetries(ctx), options
		for {
			infos, err := s.waitForCheckpoints(ctx, options)
			if err != nil {
				yield(Info{}, err)
			}
			for _, info := range infos {
				if !yield(info, nil) {
					return
				}
				options.After = info.Number
			}
			if len(infos) == 0 {
				return
			}
		}
	}
}

// lastLookTime is how long a look at the store may go on past the Timeout.
const lastLookTime = 5 * time.Second

// waitForCheckpoints returns none only if the store said so once the Timeout was over.
func (s Store) waitForCheckpoints(ctx context.Context, options WatchOptions) ([]Info, error) {
	timeout, interval := options.Timeout, cmp.Or(max(0, options.Interval), time.Second)
	if timeout <= 0 {
		timeout = math.MaxInt64 - lastLookTime
	}
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, timeout+lastLookTime)
	defer cancel()
	for {
		isLastLook := time.Since(began) >= timeout
		infos, err := s.listAbove(ctx, options.After)
		if isLastLook && len(infos) == 0 && err == nil {
			// All that the look had listed may have been pruned in favour of something newer.
			var hasNewer bool
			if hasNewer, err = s.ledger().Slots.HasAbove(ctx, options.After); hasNewer {
				continue
			}
		}
		if len(infos) > 0 || isLastLook || err != nil && (!fs.IsTransient(err) || ctx.Err() != nil) {
			return infos, err
		}
		if err != nil {
			s.logger().Warn("could not look for new checkpoints; trying again", "error", err)
		}
		select {
		case <-time.After(min(interval, timeout-time.Since(began))):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (s Store) listAbove(ctx context.Context, n int64) (infos []Info, _ error) {
	if err := s.ledger().Slots.ReadAbove(ctx, n, func(slot ledger.Slot) { infos = append(infos, s.describeSlot(slot)) }); err != nil {
		return nil, err
	}
	slices.Reverse(infos)
	return infos, nil
}
