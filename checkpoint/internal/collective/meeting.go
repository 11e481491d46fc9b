package collective

import (
	"context"
	"errors"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/internal/wait"
)

// A meeting is a round that no rank expects. One rank calls it by raising a flag, which
// the others look for now and then. So a lane of meetings writes nothing while it is idle.
//
// The flag is the record of the operation's folder. It stays until all ranks have come
// to a later meeting, so a rank that was cut off finds each one that it has missed.

// NewMeetingLane returns a lane of meetings. It stays in the store, where rivals have one winner whatever links are cut.
func (g Group) NewMeetingLane(name string) *Lane {
	g.links = nil
	return g.NewLane(name)
}

// SkipTo makes number the lane's next operation.
func (l *Lane) SkipTo(number int64) { l.next = number }

// PollFlag reads the flag of the lane's next meeting, if that is raised.
func (l *Lane) PollFlag(ctx context.Context, flag any) (isRaised bool, err error) {
	if !l.hasFolder {
		l.hasFolder, err = l.group.Transport.MayExist(ctx, l.dir)
	}
	if !l.hasFolder {
		return false, err
	}
	return l.group.pollMessage(ctx, operationDir(l.dir, l.next), flag)
}

// RaiseFlag calls the lane's next meeting. If another rank was first, it reads that
// rank's flag into flag.
func (l *Lane) RaiseFlag(ctx context.Context, flag any) error {
	dir := operationDir(l.dir, l.next)
	err := l.group.Transport.Publish(ctx, dir, flag)
	if errors.Is(err, atomicfs.ErrTaken) {
		return l.group.Transport.Read(ctx, dir, flag)
	}
	return err
}

var errCalledOff = errors.New("another rank has called off the meeting")

// Meet is like [Decide] for the meeting whose flag is raised, but every rank gets the
// same outcome, however late. A rank that fails publishes its failure as the decision,
// unless there is one, so rule must do nothing but compute.
//
// If the store keeps a rank from learning the outcome, Meet calls inDoubt, once, and
// goes on trying until ctx ends.
func Meet[T, D any](ctx context.Context, l *Lane, mine T, rule func([]T) D, inDoubt func(error)) (decision D, err error) {
	r := l.Begin().nextRound()
	r.isMeeting = true
	err = post(ctx, r, r.reportDir(r.Rank), mine, nil)
	switch {
	case err == nil && r.Rank == 0:
		decision, err = leadMeeting(ctx, r, rule)
		if err == nil {
			return decision, nil
		}
	case err == nil:
		decision, err = awaitDecision[D](ctx, r, nil)
		if !IsUnanswered(err) {
			return decision, err
		}
	}
	return callOff[D](ctx, r, err, inDoubt)
}

func leadMeeting[T, D any](ctx context.Context, r round, rule func([]T) D) (decision D, err error) {
	values, err := gatherReports[T](ctx, r, nil)
	if err != nil {
		return decision, err
	}
	decision = rule(values)
	return decision, post(ctx, r, r.decision, decision, nil)
}

// checkNotCalledOff keeps rank 0 from waiting for a rank that has given up.
func (r round) checkNotCalledOff(ctx context.Context) error {
	if !r.isMeeting {
		return nil
	}
	found, err := r.pollMessage(ctx, r.decision, new(struct{}))
	if found {
		return errCalledOff
	}
	return err
}

// callOff publishes cause as the decision unless there is one, and returns the one that stands.
func callOff[D any](ctx context.Context, r round, cause error, inDoubt func(error)) (decision D, err error) {
	for tries := 1; ; tries++ {
		var m message[D]
		if isSettled(ctx, r, cause, &m) {
			return m.outcome(r, cause)
		}
		if tries == 1 {
			inDoubt(cause)
		}
		if wait.Sleep(ctx, time.Second) != nil {
			return decision, cause
		}
	}
}

// isSettled makes one try at leaving the decision in m.
func isSettled[D any](ctx context.Context, r round, cause error, m *message[D]) bool {
	ctx, cancel := atomicfs.AfterFailure(ctx, cause)
	defer cancel()
	found, err := r.pollMessage(ctx, r.decision, m)
	if !found && err == nil {
		_ = post(ctx, r, r.decision, m.Value, cause) // the next line tells whether it landed
		found, _ = r.pollMessage(ctx, r.decision, m)
	}
	return found
}
