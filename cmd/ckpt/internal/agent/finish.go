package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/trainstatus"
)

// patience is how long an agent without a trainer goes on while no bytes move. The
// ranks that it waits for may have died too, and a restart waits for it.
const patience = time.Minute

var errTrainerGone = errors.New("the trainer has gone")

// watchTrainer notices the trainer's death also where the socket stays open, in a
// process that the trainer forked.
func (a *agent) watchTrainer(ctx context.Context) {
	parent := os.Getppid()
	ticker := time.NewTicker(200 * time.Millisecond)
	defer ticker.Stop()
	var goneAt time.Time
	for ended := a.link.ended; ; {
		select {
		case <-ctx.Done():
			return
		case <-ended:
			ended, goneAt = nil, time.Now()
		case <-ticker.C:
		}
		if os.Getppid() != parent {
			a.link.hangUp()
		}
		idle := min(time.Since(goneAt), time.Since(time.Unix(0, a.progress.lastMoved.Load())))
		if !goneAt.IsZero() && idle > patience {
			a.abort(fmt.Errorf("%w, and no bytes have moved for %v", errTrainerGone, patience))
		}
	}
}

// setDeadline gives up all work after grace. Zero only lifts the last deadline.
func (a *agent) setDeadline(grace time.Duration) {
	if a.deadline != nil {
		a.deadline.Stop()
	}
	if grace > 0 {
		a.deadline = time.AfterFunc(grace, func() { a.abort(errors.New("the grace period after SIGTERM is over")) })
	}
}

// finish completes the saves in the background, and returns the failures that the
// trainer has not heard of.
func (a *agent) finish(ctx context.Context) (err error) {
	if a.saver != nil {
		err = a.withUnheard(a.saver.Flush(context.WithoutCancel(ctx)))
		if a.ranks.WorldSize > 1 {
			a.tellOtherRanks(ctx)
		}
		err = errors.Join(err, a.saver.Close())
	}
	for _, closeOne := range slices.Backward(a.closers) {
		_ = closeOne() // all that was written is durable already
	}
	return err
}

// tellOtherRanks fails this rank's side of the next save, so that ranks which have
// begun it need not time out. It does not wait for them.
func (a *agent) tellOtherRanks(ctx context.Context) {
	a.isLeaving.Store(true)
	ctx, cancel := context.WithCancel(ctx)
	cancel()
	_, _ = a.saver.SaveCheckpoint(ctx, trainstatus.Status{}, failingPart(errTrainerGone))
}

// failingPart lets a rank take part in a save or load, and fail it on all ranks.
func failingPart(err error) checkpoint.Part {
	return checkpoint.Part{Name: valuesPart, State: failing{err}}
}

type failing struct{ err error }

func (f failing) Capture(context.Context, checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	return nil, f.err
}

func (f failing) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return nil, f.err
}
