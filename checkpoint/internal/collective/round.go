package collective

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strconv"
	"time"

	"github.com/google/uuid"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/parallel"
)

// A round is one exchange of reports for a decision.
type round struct {
	Group
	operation         *Operation
	reports, decision string // folders
	// isMeeting means that any rank may publish a failure as the decision.
	isMeeting bool
}

func (r round) reportDir(rank int) string { return path.Join(r.reports, strconv.Itoa(rank)) }

// A message is a rank's report, or rank 0's decision.
type message[T any] struct {
	Nonce     string    `json:"nonce"`
	Time      time.Time `json:"time"`
	WorldSize int       `json:"world_size"`
	Value     T         `json:"value"`
	Failure   *failure  `json:"failure,omitempty"`
}

// Decide has every rank report a value or an error. If none failed, rank 0 runs
// rule on the values, in rank order. All ranks return the same decision, unless
// they time out first.
func Decide[T, D any](ctx context.Context, op *Operation, mine T, myErr error, rule func([]T) (D, error)) (decision D, err error) {
	if op.lane.group.WorldSize == 1 {
		if myErr != nil {
			return decision, myErr
		}
		return rule([]T{mine})
	}
	r := op.nextRound()
	op.outage = nil
	if err := post(ctx, r, r.reportDir(r.Rank), mine, myErr); err != nil {
		return decision, err
	}
	if r.Rank != 0 {
		return awaitDecision[D](ctx, r, myErr)
	}
	values, err := gatherReports[T](ctx, r, myErr)
	if err == nil {
		decision, err = rule(values)
	}
	if postErr := post(ctx, r, r.decision, decision, err); postErr != nil {
		// The decision stands; the others will time out.
		r.Logger.Warn("could not tell the other ranks", "error", postErr)
		if fs.IsTransient(postErr) {
			op.outage = postErr
		}
	}
	return decision, err
}

// Agree returns nil on all ranks if it was given nil on all.
func Agree(ctx context.Context, op *Operation, myErr error) error {
	_, err := Decide(ctx, op, struct{}{}, myErr, func([]struct{}) (struct{}, error) { return struct{}{}, nil })
	return err
}

func post[T any](ctx context.Context, r round, dir string, value T, failed error) error {
	m := message[T]{Nonce: uuid.NewString(), Time: time.Now().UTC(), WorldSize: r.WorldSize, Failure: newFailure(r.Rank, failed)}
	if failed == nil {
		m.Value = value
	}
	// A rank that is cancelled still tells the others, so they need not time out.
	ctx, cancel := atomicfs.AfterFailure(ctx, failed)
	defer cancel()
	err := r.Transport.Publish(ctx, dir, m)
	if errors.Is(err, atomicfs.ErrTaken) {
		return fmt.Errorf("rank %d of launch %q has been here before: every restart needs a new launch ID, and every process its own rank", r.Rank, r.Launch)
	}
	if err != nil && failed != nil {
		return fmt.Errorf("%w; and could not tell the other ranks: %v", failed, err) //nolint:errorlint // failed is the cause
	}
	if err != nil {
		return fmt.Errorf("report to the other ranks: %w", err)
	}
	return nil
}

// gatherReports is rank 0's side of a round. It reads the reports as they come.
func gatherReports[T any](ctx context.Context, r round, myErr error) ([]T, error) {
	reports := make([]message[T], r.WorldSize)
	err := r.awaitReports(ctx, func(ranks []int) error {
		return parallel.Each(ctx, parallel.Requests(r.WorldSize), len(ranks), func(ctx context.Context, i int) error {
			return r.Transport.Read(ctx, r.reportDir(ranks[i]), &reports[ranks[i]])
		})
	})
	if err != nil {
		return nil, err
	}
	if err := r.operation.removeEarlier(ctx); err != nil {
		return nil, err
	}

	values := make([]T, len(reports))
	worst := myErr
	for rank, report := range reports {
		if report.WorldSize != r.WorldSize {
			return nil, errWorldSize(rank, report.WorldSize, r.WorldSize)
		}
		values[rank] = report.Value
		if report.Failure != nil && report.Failure.outranks(worst) {
			worst = report.Failure
		}
	}
	return values, worst
}

// awaitDecision is the other ranks' side.
func awaitDecision[D any](ctx context.Context, r round, myErr error) (D, error) {
	var m message[D]
	err := r.pollForDecision(ctx, func() (bool, error) {
		return r.pollMessage(ctx, r.decision, &m)
	})
	if err != nil {
		return m.Value, unanswered{err}
	}
	return m.outcome(r, myErr)
}

// outcome is what the decision m means to this rank, which has reported myErr.
func (m message[D]) outcome(r round, myErr error) (D, error) {
	switch {
	case m.WorldSize != r.WorldSize:
		return m.Value, errWorldSize(r.Rank, r.WorldSize, m.WorldSize)
	case m.Failure == nil:
		return m.Value, nil
	case m.Failure.Rank == r.Rank && myErr != nil:
		return m.Value, myErr
	}
	return m.Value, m.Failure
}

func errWorldSize(rank, its, leaders int) error {
	return fmt.Errorf("rank %d has world size %d, and rank 0 has %d", rank, its, leaders)
}
