// Package writer is the host's job for a Python Saver or Store: it is the writer of one root.
package writer

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/trainer"
	"github.com/ckpt/ckpt/internal/host/wire"
)

// A Job holds a Saver for a trainer.
type Job struct {
	trainer   *trainer.Trainer
	store     checkpoint.Store
	saver     *checkpoint.Saver
	worldSize int
	hasMemory bool
	// pretrained is stored with every state.
	pretrained map[string][]byte
	closers    []func() error
	// isFinishing silences events, since Finish fails one save on purpose.
	isFinishing atomic.Bool

	// The last save that started is pending if it ran in the background, and saved
	// if it blocked and succeeded.
	pending *checkpoint.Pending
	saved   *wire.Record
	// unheard are failures of saves that the Saver has reported, and the trainer is yet to get.
	unheard        error
	lastMemorySave time.Time
}

// Serve implements host.Job.
func (j *Job) Serve(ctx context.Context, r *wire.Request) (any, error) {
	switch args := r.Args.(type) {
	case *wire.Borrow:
		return j.trainer.Buffer.Lend(ctx, args.Size)
	case *wire.Reserve:
		return j.trainer.Buffer.Reserve(ctx, args.Size)
	case *wire.Save:
		return j.saveState(ctx, args, r.Body)
	case *wire.SaveFolder:
		return j.saveFolder(ctx, args)
	case *wire.FailSave:
		return nil, j.failSave(ctx, &args.Failure, args.Hurry)
	case *wire.Wait:
		return j.waitForSaves(ctx)
	case *wire.Load:
		return j.load(ctx, args, j.saver.LoadNumber)
	case *wire.Rollback:
		return j.rollBack(ctx, args)
	case *wire.AskVerdict:
		return j.verdict(ctx, args.Wait)
	case *wire.AskMemory:
		return j.memory(ctx, args), nil
	case *wire.AskLag:
		return j.lag(), nil
	}
	return nil, r.Unexpected()
}

func (j *Job) load(ctx context.Context, args *wire.Load, load trainer.LoadFunc) (wire.Found, error) {
	if strings.Contains(args.Selector, "=") {
		// A step or a score is looked up in the store, which a save may not have reached.
		j.unheard = errors.Join(j.unheard, j.saver.Flush(ctx))
	}
	return j.trainer.Load(ctx, args, j.store, load)
}

func (j *Job) rollBack(ctx context.Context, args *wire.Rollback) (wire.Found, error) {
	found, err := j.load(ctx, (*wire.Load)(args), j.saver.Rollback)
	if err == nil {
		j.pending, j.saved = nil, nil // the last save may be abandoned now
	}
	return found, err
}

func (j *Job) setDeadline(grace time.Duration) {
	var deadline time.Time
	if grace > 0 {
		deadline = time.Now().Add(grace)
	}
	j.saver.SetStopDeadline(deadline)
}

func (j *Job) lag() *wire.Lag {
	lag := j.saver.Lag()
	if lag.Saves == 0 {
		return nil
	}
	return &wire.Lag{Saves: lag.Saves, FirstStep: lag.FirstStep, LastStep: lag.LastStep, Since: lag.Since.Unix(), Failure: wire.NewFailure(lag.Err)}
}

// Finish implements host.Job. It completes the saves in the background.
func (j *Job) Finish(ctx context.Context) error {
	defer j.release()
	err := j.withUnheard(j.saver.Flush(context.WithoutCancel(ctx)))
	if j.worldSize > 1 {
		// Ranks that have begun the next save then need not time out.
		j.isFinishing.Store(true)
		_ = j.failSave(ctx, wire.ErrGone, true)
	}
	return errors.Join(err, j.saver.Close())
}

func (j *Job) release() {
	for _, closeOne := range slices.Backward(j.closers) {
		_ = closeOne() // all that was written is durable already
	}
}
