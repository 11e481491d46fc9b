// Package collective owns how the ranks of a job reach a decision, with the store as
// their only link. In a round every rank publishes a report, and rank 0 reads them
// all and publishes the decision. It knows nothing of what is being decided.
//
// All ranks that get an answer get the same one. Every wait has a deadline and names
// the ranks that are missing. A lone rank does no I/O at all.
package collective

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path"
	"strings"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
)

// A Group is one rank's view of the job that it belongs to.
type Group struct {
	Rank, WorldSize int
	// Launch is the same on all ranks, and new for every Join.
	Launch string
	// Timeout bounds each wait for the other ranks.
	Timeout time.Duration

	Ledger ledger.Ledger
	Logger *slog.Logger
}

// Validate refuses a Group that could not meet.
func (g Group) Validate() error {
	switch {
	case g.Rank < 0 || g.Rank >= g.WorldSize || g.WorldSize > format.MaxWorldSize:
		return fmt.Errorf("rank %d does not fit world size %d (the limit is %d)", g.Rank, g.WorldSize, format.MaxWorldSize)
	case g.WorldSize > 1 && g.Launch == "":
		return errors.New("several ranks need a launch ID, the same on all and new at every restart")
	case len(g.launchName()) > 240:
		return errors.New("the launch ID is too long")
	case g.Timeout < 0:
		return errors.New("the timeout is negative")
	}
	return nil
}

func (g Group) launchName() string {
	return strings.ReplaceAll(format.EscapeName(g.Launch), "/", "%2F")
}

// An Opening is what rank 0 tells the others once all have joined.
type Opening[V any] struct {
	Owner ledger.Owner `json:"owner"`
	Root  string       `json:"root"`
	Value V            `json:"value"`
}

// Join is a job's first round, held under its launch ID. It is like [Decide].
func Join[T, V any](ctx context.Context, g Group, offer T, myErr error, open func(offers []T) (Opening[V], error)) (Opening[V], error) {
	lane := &Lane{group: g, dir: path.Join(format.LaunchesDir, g.launchName())}
	return Decide(ctx, lane.Begin(), offer, myErr, open)
}
