package collective

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/ckpt/ckpt/internal/wait"
)

// On a store that serves usualReadRate reads a second, as S3 does for one prefix, all ranks together
// poll at most so often: as a wait begins, and as it goes on. Other stores get the same shares of their rate.
const usualReadRate, burstPollRate, steadyPollRate = 5_500, 4_500, 2_500

// ShortestPause is how long each rank must leave between two polls, if all are polling.
func (g Group) ShortestPause() time.Duration { return g.pauseFor(burstPollRate) }

func (g Group) pauseFor(pollRate time.Duration) time.Duration {
	return time.Duration(g.WorldSize) * time.Second / pollRate * usualReadRate / time.Duration(cmp.Or(g.ReadRate, usualReadRate))
}

var errWaitedTooLong = errors.New("waited too long")

// awaitReports passes each rank to arrived once, and returns when all have reported.
func (r round) awaitReports(ctx context.Context, arrived func(ranks []int) error) error {
	missing := r.allRanks()
	pauses := r.newPauses()
	if _, isDirect := r.Transport.(*direct); isDirect {
		_ = r.pause(ctx, 0) // a look before all have come would go to the store too
	}
	err := r.poll(ctx, pauses, func() (done bool, err error) {
		if err := r.checkNotCalledOff(ctx); err != nil {
			return false, err
		}
		var came []int
		came, missing, err = r.listReported(ctx, missing)
		if err != nil || len(came) == 0 {
			return false, err
		}
		pauses.Reset() // more are likely to follow
		return len(missing) == 0, arrived(came)
	})
	if errors.Is(err, errWaitedTooLong) {
		return r.errTimedOut(missing)
	}
	return err
}

func (r round) pollForDecision(ctx context.Context, read func() (done bool, err error)) error {
	pauses := r.newPauses()
	// The decision takes rank 0 a while, so to ask at once would be a waste.
	if err := r.pause(ctx, min(pauses.InitialInterval, r.Timeout)); err != nil {
		return err
	}
	err := r.poll(ctx, pauses, read)
	if !errors.Is(err, errWaitedTooLong) {
		return err
	}
	_, missing, err := r.listReported(ctx, r.allRanks())
	if err != nil {
		return err
	}
	if len(missing) > 0 {
		return r.errTimedOut(missing)
	}
	// The last rank may have only just come, and rank 0 has work to do.
	err = r.poll(ctx, r.newPauses(), read)
	if errors.Is(err, errWaitedTooLong) {
		return r.errTimedOut([]int{0})
	}
	return err
}

// newPauses returns the pauses between this rank's polls, which grow to about a second.
// In a large job they start and end longer, so that all ranks together leave the store
// room for the work that they are waiting for.
func (r round) newPauses() *backoff.ExponentialBackOff {
	first, longest := 2*time.Millisecond, time.Second
	if r.Rank != 0 {
		first, longest = max(first, r.ShortestPause()), max(longest, r.pauseFor(steadyPollRate))
	}
	// Each rank has a pace of its own, from 0.7 to 1.3, so that they do not all ask at once.
	pace := time.Duration(700 + (r.Rank*371+300)%600)
	return &backoff.ExponentialBackOff{InitialInterval: first / 1000 * pace, Multiplier: 1.4, MaxInterval: longest / 1000 * pace}
}

// poll calls check, less and less often, until it is done or the timeout passes.
func (r round) poll(ctx context.Context, pauses backoff.BackOff, check func() (done bool, err error)) error {
	const firstCheck, checkEvery = 10, 16
	deadline := time.Now().Add(r.Timeout)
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
		if err := r.pause(ctx, min(pauses.NextBackOff(), time.Until(deadline))); err != nil {
			return err
		}
	}
}

// pause is the wait between two polls. Over links it ends once the reports or the decision have come.
func (r round) pause(ctx context.Context, d time.Duration) error {
	links, isDirect := r.Transport.(*direct)
	switch {
	case !isDirect:
		return wait.Sleep(ctx, d)
	case r.Rank == 0:
		return links.await(ctx, awaited{r.reports, r.WorldSize}, d)
	}
	return links.await(ctx, awaited{Name: r.decision}, d)
}

func (r round) allRanks() []int {
	ranks := make([]int, r.WorldSize)
	for rank := range ranks {
		ranks[rank] = rank
	}
	return ranks
}

// listReported divides ranks into those that have reported and those that have not.
func (r round) listReported(ctx context.Context, ranks []int) (reported, missing []int, err error) {
	names, err := r.Transport.List(ctx, r.reports)
	if err != nil {
		return nil, ranks, err
	}
	present := make(map[string]bool, len(names))
	for _, name := range names {
		present[name] = true
	}
	for _, rank := range ranks {
		if present[strconv.Itoa(rank)] {
			reported = append(reported, rank)
		} else {
			missing = append(missing, rank)
		}
	}
	return reported, missing, nil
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
