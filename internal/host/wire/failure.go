package wire

import (
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps/client"
)

// ErrGone means that the client has hung up or died.
var ErrGone = errors.New("the trainer has gone")

// A usageError is a request that can never succeed.
type usageError struct{ error }

// AsUsage marks an error, if there is one, as that of a request which can never succeed.
func AsUsage(err error) error {
	if err == nil {
		return nil
	}
	return usageError{err}
}

// Usagef is AsUsage for a new error.
func Usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// A Failure is an error on its way to or from a client.
type Failure struct {
	Kind    string `json:"kind"`
	Message string `json:"message"`
}

// failureKinds has the most telling kinds first.
var failureKinds = []struct {
	name string
	err  error
}{
	{"interrupted", client.ErrInterrupted},
	{"refused", client.ErrRefused},
	{"fenced", checkpoint.ErrFenced},
	{"incompatible", checkpoint.ErrIncompatible},
	{"corrupt", checkpoint.ErrCorrupt},
	{"diverged", checkpoint.ErrDiverged},
	{"no_checkpoint", checkpoint.ErrNoCheckpoint},
}

// NewFailure returns nil for nil.
func NewFailure(err error) *Failure {
	if err == nil {
		return nil
	}
	if errors.As(err, new(usageError)) {
		return &Failure{"usage", err.Error()}
	}
	for _, kind := range failureKinds {
		if errors.Is(err, kind.err) {
			return &Failure{kind.name, err.Error()}
		}
	}
	return &Failure{"failed", err.Error()}
}

// Err returns nil for nil.
func (f *Failure) Err() error {
	if f == nil {
		return nil
	}
	return f
}

func (f *Failure) Error() string { return f.Message }

// Is matches only ErrIncompatible: a trainer's word must not prove damage, or a fence.
func (f *Failure) Is(target error) bool {
	return f.Kind == "incompatible" && errors.Is(target, checkpoint.ErrIncompatible)
}
