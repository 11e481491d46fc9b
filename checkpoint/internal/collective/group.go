// Package collective owns how the ranks of a job reach a decision. In a round every rank
// publishes a report over a [Transport], and rank 0 reads them all and publishes the
// decision. The package knows nothing of what is being decided.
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
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// A Group is one rank's view of the job that it belongs to.
type Group struct {
	Rank, WorldSize int
	// Launch is the same on all ranks, and new for every [Group.Arrive].
	Launch string
	// Timeout bounds each wait for the other ranks.
	Timeout time.Duration
	// ReadRate is the store's, as fs.ReadRate gives it.
	ReadRate int

	Transport Transport
	Logger    *slog.Logger

	// job is the folder of the Group's lanes. isFenced, if set, is asked now and then during
	// a wait, so as not to wait for a job that is over.
	job      string
	isFenced func(context.Context) bool
	// links, once it holds a Transport, takes the place of the one above in the Group's lanes.
	links *atomic.Pointer[direct]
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

// Arrive starts the first operation of a launch, which is held under its launch ID. No writer
// sweeps that within a day, unless the launch became a writer and has been fenced.
func (g Group) Arrive() *Operation {
	lane := &Lane{group: g, dir: path.Join(format.LaunchesDir, g.launchName())}
	return lane.Begin()
}

// Leave ends the operation of ranks that Arrive but do not become the writer, once all have had
// every answer. Rank 0 waits until the others have said so, and removes what they all wrote.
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
	return r.Transport.Remove(ctx, o.lane.dir)
}
