package collective

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

// A failure is an error on its way to another rank.
type failure struct {
	Rank    int      `json:"rank"`
	Message string   `json:"message"`
	Matches []string `json:"matches,omitempty"`
}

// ErrMovedOn means that another rank has given up this operation for a later one.
var ErrMovedOn = errors.New("another rank has given up on this call, and gone on to a later one")

// relayedKinds are the errors that a failure still matches on the other ranks.
var relayedKinds = []error{
	format.ErrNoCheckpoint, format.ErrCorrupt, format.ErrIncompatible, format.ErrFenced, format.ErrUnknownOutcome,
	format.ErrDiverged, format.ErrUnfit, format.ErrBaseDamaged, format.ErrOvertaken, ErrMovedOn, context.DeadlineExceeded,
}

func newFailure(rank int, err error) *failure {
	if err == nil {
		return nil
	}
	if relayed, ok := errors.AsType[*failure](err); ok {
		return relayed
	}
	f := &failure{Rank: rank, Message: err.Error()}
	for _, kind := range relayedKinds {
		if errors.Is(err, kind) {
			f.Matches = append(f.Matches, kind.Error())
		}
	}
	return f
}

func (f *failure) Error() string { return fmt.Sprintf("rank %d: %s", f.Rank, f.Message) }

func (f *failure) Is(target error) bool { return slices.Contains(f.Matches, target.Error()) }

// outranks says which of two failures the ranks hear of. Damage lets a load fall
// back, so any other failure comes before it.
func (f *failure) outranks(other error) bool {
	return other == nil || errors.Is(other, format.ErrCorrupt) && !errors.Is(f, format.ErrCorrupt)
}

type unanswered struct{ error }

func (u unanswered) Unwrap() error { return u.error }

// IsUnanswered reports whether err leaves open what rank 0 decided.
func IsUnanswered(err error) bool {
	return errors.As(err, new(unanswered))
}
