// Package tier says what a Saver needs of a tier: a place, nearer than the store, that holds saves.
// Package upload is the tier of the disk cache.
//
// A new tier is a package with a [Kind] and a [Tier], and one line in the list in checkpoint/open.go.
package tier

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ckpt/ckpt/checkpoint/internal/atomicfs"
	"github.com/ckpt/ckpt/checkpoint/internal/chunk"
	"github.com/ckpt/ckpt/checkpoint/internal/collective"
	"github.com/ckpt/ckpt/checkpoint/internal/commit"
	"github.com/ckpt/ckpt/checkpoint/internal/format"
	"github.com/ckpt/ckpt/checkpoint/internal/grace"
	"github.com/ckpt/ckpt/checkpoint/internal/ledger"
)

// A Kind is a sort of tier, with its options. Every Kind takes part in every Open, even if
// the options leave it unused, because an earlier writer may have used it.
type Kind interface {
	// String names the tier in errors, such as "a cache".
	String() string
	// Check runs before the root is opened, and changes nothing. All ranks must use the tier, or none.
	Check(ctx context.Context) (isUsed bool, err error)
	// Open runs on all ranks of a job that uses the tier. It recovers what earlier writers
	// left there, and describes their saves that are lost.
	Open(ctx context.Context, job Job) (_ Tier, lost []string, _ error)
	// GiveUp runs instead, on rank 0, for a new owner that does not use the tier.
	GiveUp(ctx context.Context, root ledger.Ledger, owner ledger.Owner) (lost []string, _ error)
}

// A Job is what a tier may use of the writer that has opened it.
type Job struct {
	Writer *commit.Writer
	// Background ends when the Saver is aborted or closed.
	Background context.Context
	// Clock says whether the job is stopping, and must hear of the progress in the background.
	Clock     *grace.Clock
	Retention Retention
	// OnUpload hears of the end of each try at taking a save to the store.
	OnUpload func(began time.Time, save format.Summary, err error)
}

// Retention prunes for the writer that has claimed a number. It only logs a failure.
type Retention interface {
	// AfterCommit applies the keep rules.
	AfterCommit(ctx context.Context, committed format.Summary)
	// MakeRoom also frees the files of every save that was given up.
	MakeRoom(ctx context.Context, claimed int64)
}

// A Tier is open for one rank of one writer. All ranks make the same calls. Lag may be called
// at any time, and the other methods are called one at a time.
type Tier interface {
	// Admit runs before save is captured, and may wait for room unless the job is stopping. A save that
	// no tier takes goes straight to the store. base, if not nil, is the save that the new one would
	// build on; to end its Chain makes the new one full.
	Admit(ctx context.Context, save, base *commit.Save) (takes bool, err error)
	// Save returns once a save that the tier has taken is durable there. If this rank's capture
	// has failed, Save only tells the other ranks. No grace period ends it, so it must bound its waits.
	Save(ctx context.Context, save *commit.Save, captureErr error, write Write) (Upload, error)
	// BeginLoad says what a load can read from the tier. It may hold rounds in op.
	BeginLoad(ctx context.Context, op *collective.Operation) (Holdings, error)
	// BeginRollback returns once the tier will commit nothing more of the saves so far.
	BeginRollback(ctx context.Context) (Holdings, error)
	// Flush returns once no save is on its way to the store, or a try at taking one there has failed.
	Flush(ctx context.Context) error
	// Lag never waits.
	Lag() Lag
	// Close runs once the Job's Background has ended.
	Close()
}

// Write puts the files of a save in a folder, and completes its receipt.
type Write func(to atomicfs.Tree, dir string) error

// An Upload is a save's way from a tier to the store.
type Upload interface {
	// AwaitTry returns once the upload is over, or a further try has failed.
	AwaitTry(ctx context.Context) error
	// Outcome returns the checkpoint, or the error of the last try.
	Outcome() (format.Summary, error)
	// State says whether the upload is over for good, and how it has failed so far. A failure
	// no longer counts once the store has a newer save.
	State() (isOver bool, failure error)
}

// Holdings are what a tier offers to one load or rollback. Every field is optional.
type Holdings struct {
	// Copies are the folders of saves, by UUID. Reads try them before the store, and check every byte.
	Copies map[string]chunk.Folder
	// Unstored are those among the Copies that the store lacks, newest first. A load tries
	// them first, so all ranks must offer the same.
	Unstored []*format.Manifest
	// Shortcut returns a cheaper way, or nil, to the stored files of a checkpoint of so many ranks.
	Shortcut func(worldSize int) chunk.Shortcut
	// Release is called when a load has ended.
	Release func()
	// RolledBack is called once a rollback is committed.
	RolledBack func(rollback format.Summary)
}

// A Lag says how far the store is behind a tier. Its fields are those of checkpoint.Lag.
type Lag struct {
	Saves               int
	FirstStep, LastStep int64
	Since               time.Time
	Err                 error
	// LastNumber is the number of the save of LastStep.
	LastNumber int64
}

// ErrAbove returns an error if the store lacks an acknowledged save whose number is above n.
func (l Lag) ErrAbove(n int64) error {
	if l.LastNumber <= n {
		return nil
	}
	return fmt.Errorf("the save of step %d is not in the store: %w", l.LastStep, cmp.Or(l.Err, errors.New("it is still uploading")))
}
