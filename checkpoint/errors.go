package checkpoint

import (
	"errors"

	"github.com/ckpt/ckpt/checkpoint/internal/format"
)

var (
	// ErrNoCheckpoint means the store answered and holds no such checkpoint.
	ErrNoCheckpoint = format.ErrNoCheckpoint
	// ErrCorrupt means stored bytes are missing or wrong. Trouble in reaching
	// them is never reported this way.
	ErrCorrupt = format.ErrCorrupt
	// ErrIncompatible means a checkpoint is intact, but has other parts, shapes
	// or a newer format than the loader.
	ErrIncompatible = format.ErrIncompatible
	// ErrDiverged means that weights or optimizer state are not finite: in a save, which ends
	// a Loop, or in every checkpoint that a load of the newest could take.
	ErrDiverged = format.ErrDiverged
	// ErrFenced means a newer writer has opened the root. It is final.
	ErrFenced = format.ErrFenced
	// ErrUnknownOutcome means a save may or may not have been committed. Either
	// way the store is sound, and the Saver can go on.
	ErrUnknownOutcome = format.ErrUnknownOutcome
	// ErrStopped means a Loop was told to stop, and saved before it did.
	ErrStopped = errors.New("stopped by a signal after saving")

	errClosed = errors.New("the saver is closed")
)
