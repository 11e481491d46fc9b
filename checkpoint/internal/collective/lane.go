package collective

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strconv"
	"sync"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/wait"
)

// A Lane is a sequence of operations that all ranks go through in step. Lanes do
// not wait for each other.
//
// A rank that gives up an operation goes on to a later one. The others see that
// and give up too, with ErrMovedOn, so an outage leaves no rank behind for good.
type Lane struct {
	group Group
	dir   string
	next  int64
	// hasFolder means that dir is known to exist.
	hasFolder bool
}

// NewLane returns a lane of a Group that is the root's writer.
func (g Group) NewLane(name string) *Lane { return &Lane{group: g, dir: path.Join(g.job, name)} }

// An Operation numbers its rounds from 0. So one that fails at different points on
// different ranks does not put the next one out of step.
type Operation struct {
	lane   *Lane
	number int64
	round  int
	outage error
}

// Begin starts the lane's next operation.
func (l *Lane) Begin() *Operation { return l.BeginAt(l.next) }

// BeginAt starts the operation with a number that all ranks know, or the next one
// if the lane is past that.
func (l *Lane) BeginAt(number int64) *Operation {
	number = max(number, l.next)
	l.next = number + 1
	return &Operation{lane: l, number: number}
}

// BeginWithOthers is for work that each rank retries on its own. It joins the latest
// operation that another rank is waiting in, or else starts a new one.
func (l *Lane) BeginWithOthers(ctx context.Context) (*Operation, error) {
	if l.group.WorldSize == 1 {
		return l.Begin(), nil
	}
	numbers, err := l.listOperations(ctx)
	if err != nil {
		return nil, err
	}
	if len(numbers) == 0 || slices.Max(numbers) < l.next {
		return l.Begin(), nil
	}
	latest := slices.Max(numbers)
	isOver, err := l.group.linked().pollMessage(ctx, decisionDir(l.dir, latest, 0), new(struct{}))
	if err != nil {
		return nil, err
	}
	if isOver {
		latest++
	}
	return l.BeginAt(latest), nil
}

// Alone returns an operation of a process that has no other ranks.
func Alone() *Operation {
	return &Operation{lane: &Lane{group: Group{WorldSize: 1}}}
}

func (l *Lane) listOperations(ctx context.Context) ([]int64, error) {
	names, err := l.group.linked().Transport.List(ctx, l.dir)
	var numbers []int64
	for _, name := range names {
		if number, err := strconv.ParseInt(name, 10, 64); err == nil {
			numbers = append(numbers, number)
		}
	}
	return numbers, err
}

func (o *Operation) nextRound() round {
	r := round{Group: o.lane.group.linked(), operation: o, reports: reportsDir(o.lane.dir, o.number, o.round), decision: decisionDir(o.lane.dir, o.number, o.round)}
	o.round++
	return r
}

func operationDir(lane string, operation int64) string { return path.Join(lane, fmt.Sprint(operation)) }

func reportsDir(lane string, operation int64, round int) string {
	return path.Join(operationDir(lane, operation), fmt.Sprint(round))
}

// decisionDir is not among the reports, because on a mount each poll lists its parent.
func decisionDir(lane string, operation int64, round int) string {
	return path.Join(operationDir(lane, operation), fmt.Sprint(decisionPrefix, round))
}

const decisionPrefix = "decision-"

// checkWanted returns an error if it is known that nobody will answer this operation.
func (o *Operation) checkWanted(ctx context.Context) error {
	l := o.lane
	if l.group.isFenced == nil {
		return nil
	}
	if l.group.isFenced(ctx) {
		return format.ErrFenced
	}
	ctx, cancel := wait.Briefly(ctx)
	defer cancel()
	if numbers, _ := l.listOperations(ctx); len(numbers) > 0 && slices.Max(numbers) > o.number {
		return ErrMovedOn
	}
	return nil
}

// TidyDuring runs work, while rank 0 removes what the ranks wrote in earlier operations.
// All ranks must have reported in this one.
//
// Thousands of deletes take seconds. An operation that calls this once it is decided
// spares a later one from making all ranks wait for them.
func (o *Operation) TidyDuring(ctx context.Context, work func()) {
	var removal sync.WaitGroup
	if g := o.lane.group; g.Rank == 0 && g.WorldSize > 1 {
		removal.Go(func() { _ = o.lane.removeBefore(ctx, o.number) }) // or the next operation does
	}
	work()
	removal.Wait()
}

func (l *Lane) removeBefore(ctx context.Context, first int64) error {
	numbers, err := l.listOperations(ctx)
	for _, number := range numbers {
		if err == nil && number < first {
			err = l.group.linked().Transport.Remove(ctx, operationDir(l.dir, number))
		}
	}
	return err
}

// removeEarlier is for rank 0 once all ranks are here, so that none needs the earlier
// operations any more. It leaves the last of them to TidyDuring. What it fails to remove,
// the next operation does, so it returns an error only if the whole store is out of reach.
func (o *Operation) removeEarlier(ctx context.Context) error {
	if o.number < 2 || o.round > 1 {
		return nil
	}
	err := o.lane.removeBefore(ctx, o.number-1)
	if !fs.IsTransient(err) {
		return nil
	}
	ctx, cancel := wait.Briefly(ctx)
	defer cancel()
	if _, again := o.lane.listOperations(ctx); again != nil {
		return err
	}
	return nil
}

// Outage returns the error, if any, with which an outage kept rank 0 from publishing
// its last decision. More work would only wait that outage out again.
func (o *Operation) Outage() error { return o.outage }
