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
	"strconv"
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
type Opening[R any] struct {
	Owner    ledger.Owner `json:"owner"`
	Recovery R            `json:"recovery"`
}

// Join is a job's first round, held under its launch ID. It is like [Decide].
func Join[T, R any](ctx context.Context, g Group, offer T, myErr error, open func(offers []T) (Opening[R], error)) (Opening[R], error) {
	lane := &Lane{group: g, dir: path.Join(format.LaunchesDir, g.launchName())}
	return Decide(ctx, lane.Begin(), offer, myErr, open)
}

// A Lane is a sequence of operations that all ranks go through in step. Lanes do
// not wait for each other.
type Lane struct {
	group Group
	dir   string
	// owner, if set, is checked now and then, so as not to wait for a job that is over.
	owner *ledger.Owner

	next    int
	cleaned int // operations below this have been removed
}

// NewLane returns a lane of the job that has joined as owner.
func (g Group) NewLane(owner ledger.Owner, name string) *Lane {
	return &Lane{group: g, dir: path.Join(format.RoundsDir, format.Number(owner.Opened), name), owner: &owner}
}

// An Operation numbers its rounds from 0. So one that fails at different points on
// different ranks does not put the next one out of step.
type Operation struct {
	lane          *Lane
	number, round int
}

// Begin starts the lane's next operation.
func (l *Lane) Begin() *Operation {
	l.next++
	return &Operation{lane: l, number: l.next - 1}
}

// Alone returns an operation of a process that has no other ranks.
func Alone() *Operation {
	return &Operation{lane: &Lane{group: Group{WorldSize: 1}}}
}

func (o *Operation) nextRound() round {
	o.round++
	return round{Group: o.lane.group, operation: o, dir: roundDir(o.lane.dir, o.number, o.round-1)}
}

func roundDir(lane string, operation, round int) string {
	return path.Join(lane, strconv.Itoa(operation), strconv.Itoa(round))
}

// removeEarlier is for rank 0 once all ranks are here, so that none needs the
// earlier operations any more.
func (o *Operation) removeEarlier(ctx context.Context) {
	l := o.lane
	for l.cleaned < o.number {
		if err := l.group.Ledger.FS.Remove(ctx, path.Join(l.dir, strconv.Itoa(l.cleaned))); err != nil {
			return // the next operation tries again
		}
		l.cleaned++
	}
}
