package collective

import (
	"context"
	"path"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// Visit starts the one operation of ranks that do not become the root's writer. It
// is held under their launch ID, which no writer sweeps within a day.
func (g Group) Visit() *Operation {
	lane := &Lane{group: g, dir: path.Join(format.LaunchesDir, g.launchName())}
	return lane.Begin()
}

// Leave ends a visit in which all ranks have had every answer. Rank 0 waits until
// the others have said so, and removes what they all wrote.
func (o *Operation) Leave(ctx context.Context) error {
	if o.lane.group.WorldSize == 1 {
		return nil
	}
	r := o.nextRound()
	if err := post(ctx, r, r.reportDir(r.Rank), struct{}{}, nil); err != nil || r.Rank != 0 {
		return err
	}
	if err := r.awaitReports(ctx, func([]int) error { return nil }); err != nil {
		return err
	}
	return r.Ledger.Remove(ctx, o.lane.dir)
}
