package checkpoint

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/google/uuid"

	"github.com/ckpt/ckpt/fs"
)

// Ranks places a process among those that save together. The zero value is a lone
// process. Package role reads these values from a launcher's environment.
//
// With several ranks, Open and every save and load are collective: all ranks make
// the same calls in the same order. They meet in the store and need no other link.
type Ranks struct {
	Rank, WorldSize int
	// Launch is the same on all ranks, and must be new for every Open.
	Launch string
	// Timeout bounds each wait for the other ranks, which includes the time they
	// take to write or read. The default is 10 minutes.
	Timeout time.Duration
}

func (r Ranks) withDefaults() (Ranks, error) {
	r.WorldSize, r.Timeout = cmp.Or(r.WorldSize, 1), cmp.Or(r.Timeout, 10*time.Minute)
	switch {
	case r.Rank < 0 || r.Rank >= r.WorldSize || r.WorldSize > maxWorldSize:
		return r, fmt.Errorf("rank %d does not fit world size %d (the limit is %d)", r.Rank, r.WorldSize, maxWorldSize)
	case r.WorldSize > 1 && r.Launch == "":
		return r, errors.New("several ranks need a launch ID, the same on all and new at every restart")
	case len(r.launchName()) > 240:
		return r, errors.New("the launch ID is too long")
	case r.Timeout < 0:
		return r, errors.New("the timeout is negative")
	}
	return r, nil
}

func (r Ranks) launchName() string { return strings.ReplaceAll(escapeName(r.Launch), "/", "%2F") }

// A lane is a sequence of operations that all ranks go through in step. Lanes do
// not wait for each other.
type lane struct {
	Ranks
	store Store
	dir   string
	// fenced, if set, is asked now and then, so as not to wait for a job that is over.
	fenced func(context.Context) error

	next    int
	cleaned int // operations below this have been removed
}

func alone() *lane { return &lane{Ranks: Ranks{WorldSize: 1}} }

// rounds numbers the exchanges of one operation. An operation that fails at
// different points on different ranks does not put the next one out of step.
type rounds struct {
	*lane
	operation, round int
}

func (l *lane) begin() *rounds {
	l.next++
	return &rounds{lane: l, operation: l.next - 1}
}

// A message is a rank's report, or rank 0's decision.
type message[T any] struct {
	Nonce     string    `json:"nonce"`
	Time      time.Time `json:"time"`
	WorldSize int       `json:"world_size"`
	Value     T         `json:"value"`
	Failure   *failure  `json:"failure,omitempty"`
}

const decisionName = "decision"

// decide has every rank report a value or an error. If none failed, rank 0 runs
// rule on the values, in rank order. All ranks return the same decision, unless
// they time out first.
func decide[T, D any](ctx context.Context, r *rounds, mine T, myErr error, rule func([]T) (D, error)) (decision D, err error) {
	if r.WorldSize == 1 {
		if myErr != nil {
			return decision, myErr
		}
		return rule([]T{mine})
	}
	dir := path.Join(r.dir, strconv.Itoa(r.operation), strconv.Itoa(r.round))
	r.round++
	if err := post(ctx, r, dir, strconv.Itoa(r.Rank), mine, myErr); err != nil {
		return decision, err
	}
	if r.Rank != 0 {
		return awaitDecision[D](ctx, r, dir, myErr)
	}
	values, err := gather[T](ctx, r, dir, myErr)
	if err == nil {
		decision, err = rule(values)
	}
	if postErr := post(ctx, r, dir, decisionName, decision, err); postErr != nil {
		// The decision stands; the others will time out.
		r.store.warn("could not tell the other ranks", "error", postErr)
	}
	return decision, err
}

// agree returns nil on all ranks if it was given nil on all.
func agree(ctx context.Context, r *rounds, myErr error) error {
	_, err := decide(ctx, r, struct{}{}, myErr, func([]struct{}) (struct{}, error) { return struct{}{}, nil })
	return err
}

func post[T any](ctx context.Context, r *rounds, dir, name string, value T, failed error) error {
	m := message[T]{Nonce: uuid.NewString(), Time: time.Now().UTC(), WorldSize: r.WorldSize, Failure: newFailure(r.Rank, failed)}
	if failed == nil {
		m.Value = value
	}
	data, err := json.Marshal(m)
	if err != nil {
		return err
	}
	// A rank that is cancelled still tells the others, so they need not time out.
	ctx, cancel := linger(ctx)
	defer cancel()
	err = r.store.publishRecord(ctx, publication{stage: path.Join(dir, "stage-"+m.Nonce), dir: path.Join(dir, name), file: recordFile, data: data})
	if errors.Is(err, errTaken) {
		return fmt.Errorf("rank %d of launch %q has been here before: every restart needs a new launch ID, and every process its own rank", r.Rank, r.Launch)
	} else if err != nil {
		return fmt.Errorf("report to the other ranks: %w", causeOfUnknown(err))
	}
	return nil
}

func gather[T any](ctx context.Context, r *rounds, dir string, myErr error) ([]T, error) {
	var missing []int
	err := r.poll(ctx, func() (done bool, err error) {
		missing, err = r.missing(ctx, dir)
		return len(missing) == 0, err
	})
	if errors.Is(err, errWaitedTooLong) {
		return nil, r.timedOut(missing)
	} else if err != nil {
		return nil, err
	}
	reports := make([]message[T], r.WorldSize)
	err = inParallel(ctx, parallelReads, len(reports), func(ctx context.Context, rank int) error {
		return r.store.readRecord(ctx, path.Join(dir, strconv.Itoa(rank)), &reports[rank])
	})
	if err != nil {
		return nil, err
	}
	// Everyone is here, so nobody still needs an earlier operation.
	for ; r.cleaned < r.operation; r.cleaned++ {
		if err := r.store.FS.Remove(ctx, path.Join(r.dir, strconv.Itoa(r.cleaned))); err != nil {
			break // the next operation tries again
		}
	}

	values := make([]T, len(reports))
	worst := myErr
	for rank, report := range reports {
		if report.WorldSize != r.WorldSize {
			return nil, errWorldSize(rank, report.WorldSize, r.WorldSize)
		}
		values[rank] = report.Value
		// Damage lets a load fall back, so any other failure outranks it.
		if f := report.Failure; f != nil && (worst == nil || errors.Is(worst, ErrCorrupt) && !errors.Is(f, ErrCorrupt)) {
			worst = f
		}
	}
	return values, worst
}

func errWorldSize(rank, its, leaders int) error {
	return fmt.Errorf("rank %d has world size %d, and rank 0 has %d", rank, its, leaders)
}

// An unanswered error means that rank 0 may have decided either way.
type unanswered struct{ error }

func (u unanswered) Unwrap() error { return u.error }

func awaitDecision[D any](ctx context.Context, r *rounds, dir string, myErr error) (D, error) {
	var m message[D]
	read := func() (bool, error) {
		err := r.store.readRecord(ctx, path.Join(dir, decisionName), &m)
		if errors.Is(err, fs.ErrNotExist) {
			return false, nil
		}
		return true, err
	}
	err := r.poll(ctx, read)
	if errors.Is(err, errWaitedTooLong) {
		var missing []int
		if missing, err = r.missing(ctx, dir); len(missing) > 0 {
			err = r.timedOut(missing)
		} else if err == nil {
			// The last rank may have only just come, and rank 0 has work to do.
			if err = r.poll(ctx, read); errors.Is(err, errWaitedTooLong) {
				err = r.timedOut([]int{0})
			}
		}
	}
	switch {
	case err != nil:
		return m.Value, unanswered{err}
	case m.WorldSize != r.WorldSize:
		return m.Value, errWorldSize(r.Rank, r.WorldSize, m.WorldSize)
	case m.Failure == nil:
		return m.Value, nil
	case m.Failure.Rank == r.Rank && myErr != nil:
		return m.Value, myErr
	}
	return m.Value, m.Failure
}

func (r *rounds) missing(ctx context.Context, dir string) ([]int, error) {
	entries, err := r.store.FS.List(ctx, dir)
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

func (r *rounds) timedOut(missing []int) error {
	names := make([]string, min(len(missing), 20))
	for i := range names {
		names[i] = fmt.Sprint("rank ", missing[i])
	}
	if more := len(missing) - len(names); more > 0 {
		names = append(names, fmt.Sprint(more, " more"))
	}
	return fmt.Errorf("launch %q waited %v for %s: %w", r.Launch, r.Timeout, strings.Join(names, ", "), context.DeadlineExceeded)
}

var errWaitedTooLong = errors.New("waited too long")

// poll calls check, less and less often, until it is done or the timeout passes.
func (r *rounds) poll(ctx context.Context, check func() (done bool, err error)) error {
	const fenceCheckEvery = 16
	deadline := time.Now().Add(r.Timeout)
	pauses := backoff.ExponentialBackOff{InitialInterval: 2 * time.Millisecond, RandomizationFactor: 0.3, Multiplier: 1.4, MaxInterval: time.Second}
	for polls := 1; ; polls++ {
		late := !time.Now().Before(deadline)
		var fenced error
		if r.fenced != nil && (late || polls%fenceCheckEvery == 0) {
			fenced = r.fenced(ctx)
		}
		switch done, err := check(); {
		case done || err != nil:
			return err
		case fenced != nil:
			return fenced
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

// A failure is an error on its way to another rank.
type failure struct {
	Rank    int      `json:"rank"`
	Message string   `json:"message"`
	Matches []string `json:"matches,omitempty"`
}

func newFailure(rank int, err error) *failure {
	if err == nil {
		return nil
	}
	if relayed, ok := errors.AsType[*failure](err); ok {
		return relayed
	}
	f := &failure{Rank: rank, Message: err.Error()}
	for _, kind := range []error{ErrNoCheckpoint, ErrCorrupt, ErrIncompatible, ErrFenced, ErrUnknownOutcome, context.DeadlineExceeded} {
		if errors.Is(err, kind) {
			f.Matches = append(f.Matches, kind.Error())
		}
	}
	return f
}

func (f *failure) Error() string { return fmt.Sprintf("rank %d: %s", f.Rank, f.Message) }

func (f *failure) Is(target error) bool {
	return slices.Contains(f.Matches, target.Error())
}
