package checkpoint

import (
	"context"
	"errors"

	"github.com/ckpt/ckpt/checkpoint/internal/collective"
)

// LoadTogether is [Store.Load] for several ranks, which all call it with a new launch
// ID. All load the same checkpoint or none does, and each reads only what it needs.
// The ranks meet in the store, so they must be able to write there, but they fence
// nobody.
func (s Store) LoadTogether(ctx context.Context, ranks Ranks, number int64, parts ...Part) (Info, error) {
	group := ranks.group(s)
	if err := group.Validate(); err != nil {
		return Info{}, err
	}
	ctx = s.watchRetries(ctx)
	op := group.Arrive()
	if err := s.checkLoadable(parts); err != nil {
		return Info{}, collective.Agree(ctx, op, err)
	}
	info, err := s.timeLoad(ctx, number, loader{store: s, op: op, stage: stageParts(parts, group.Rank, group.WorldSize)}.load)
	// After any other failure a rank may be missing, and leaving would wait for it.
	if err == nil || errors.Is(err, ErrNoCheckpoint) {
		if err := op.Leave(ctx); err != nil {
			s.logger().Warn("could not remove the ranks' messages; a later prune will", "error", err)
		}
	}
	return info, err
}
