package format

import (
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/incompatible"
)

// Package checkpoint exports and documents these.
var (
	ErrNoCheckpoint   = errors.New("no checkpoint")
	ErrCorrupt        = errors.New("checkpoint is damaged")
	ErrIncompatible   = incompatible.Err
	ErrDiverged       = errors.New("training has diverged")
	ErrFenced         = errors.New("fenced by a newer writer")
	ErrUnknownOutcome = errors.New("outcome of the commit is unknown")
)

// Corruptf returns an error that matches ErrCorrupt and says what is damaged.
func Corruptf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrCorrupt, fmt.Sprintf(format, args...))
}

// ErrUnfit means that a save can never be committed, however often that is tried.
var ErrUnfit = errors.New("the save cannot be committed")

// ErrBaseDamaged means that a save must be made in full instead.
var ErrBaseDamaged = errors.New("the checkpoint that it builds on cannot be used")

// ErrOvertaken means that a try at an upload was cut short, to let a job's last save go first.
var ErrOvertaken = errors.New("the last save has overtaken it")

type unfit struct{ error }

func (u unfit) Unwrap() []error { return []error{ErrUnfit, u.error} }

// Unfit makes err match ErrUnfit, and keeps its text. Unfit(nil) is nil.
func Unfit(err error) error {
	if err == nil {
		return nil
	}
	return unfit{err}
}

// ErrOverwritten means that a load has failed after it began to change live state.
var ErrOverwritten = errors.New("the state is in part overwritten")

type overwritten struct{ error }

func (o overwritten) Unwrap() []error { return []error{ErrOverwritten, o.error} }

// Overwritten makes err match ErrOverwritten, and keeps its text. Overwritten(nil) is nil.
func Overwritten(err error) error {
	if err == nil {
		return nil
	}
	return overwritten{err}
}

// AnySize stands for a size that is not known.
const AnySize = -1

// CheckStat judges what Stat said of an object that a manifest lists. Absence and a
// wrong size are damage; any other error is returned as it is.
func CheckStat(name string, size int64, entry fs.Entry, statErr error) error {
	switch {
	case errors.Is(statErr, fs.ErrNotExist) || statErr == nil && entry.IsDir:
		return Corruptf("%s is missing", name)
	case statErr == nil && size != AnySize && entry.Size != size:
		return Corruptf("%s has %d bytes instead of %d", name, entry.Size, size)
	}
	return statErr
}
