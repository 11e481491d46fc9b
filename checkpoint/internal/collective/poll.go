package collective

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
)

var errWaitedTooLong = errors.New("waited too long")

func (r round) awaitReports(ctx context.Context) error {
	var missing []int
	err := r.poll(ctx, func() (done bool, err error) {
		missing, err = r.listMissingRanks(ctx)
		return len(missing) == 0, err
	})
	if errors.Is(err, errWaitedTooLong) {
		return r.errTimedOut(missing)
	}
	return err
}

func (r round) pollForDecision(ctx context.Context, read func() (done bool, err error)) error {
	err := r.poll(ctx, read)
	if !errors.Is(err, errWaitedTooLong) {
		return err
	}
	missing, err := r.listMissingRanks(ctx)
	if err != nil {
		return err
	}
	if len(missing) > 0 {
		return r.errTimedOut(missing)
	}
	// The last rank may have only just come, and rank 0 has work to do.
	err = r.poll(ctx, read)
	if errors.Is(err, errWaitedTooLong) {
		return r.errTimedOut([]int{0})
	}
	return err
}

// poll calls check, less and less often, until it is done or the timeout passes.
func (r round) poll(ctx context.Context, check func() (done bool, err error)) error {
	const firstCheck, checkEvery = 10, 16
	deadline := time.Now().Add(r.Timeout)
	// Each rank has a pace of its own, from 0.7 to 1.3, so that they do not all ask at once.
	pace := time.Duration(700 + (r.Rank*371+300)%600)
	pauses := backoff.ExponentialBackOff{InitialInterval: 2 * time.Microsecond * pace, Multiplier: 1.4, MaxInterval: time.Millisecond * pace}
	for polls := 1; ; polls++ {
		late := !time.Now().Before(deadline)
		// Asking first lets an answer that came in between still count.
		var unwanted error
		if late || polls%checkEvery == firstCheck {
			unwanted = r.operation.checkWanted(ctx)
		}
		done, err := check()
		switch {
		case done || err != nil:
			return err
		case unwanted != nil:
			return unwanted
		case late:
			return errWaitedTooLong
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(min(pauses.NextBackOff(), time.Until(deadline))):
		}
	}
}

func (r round) listMissingRanks(ctx context.Context) ([]int, error) {
	entries, err := r.Ledger.FS.List(ctx, r.dir)
	if err != nil {
		return nil, err
	}
	present := make(map[string]bool, len(entries))
	for _, entry := range entries {
		present[entry.Name] = true
	}
	var missing []int
	for rank := range r.WorldSize {
		if !present[strconv.Itoa(rank)] {
			missing = append(missing, rank)
		}
	}
	return missing, nil
}

func (r round) errTimedOut(missing []int) error {
	names := make([]string, min(len(missing), 20))
	for i := range names {
		names[i] = fmt.Sprint("rank ", missing[i])
	}
	if more := len(missing) - len(names); more > 0 {
		names = append(names, fmt.Sprint(more, " more"))
	}
	return fmt.Errorf("launch %q waited %v for %s: %w", r.Launch, r.Timeout, strings.Join(names, ", "), context.DeadlineExceeded)
}
