package writer

import (
	"context"
	"errors"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/trainer"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/wait"
)

// saveState makes a call to the Saver whatever is wrong with the request, so that the
// ranks stay in step.
func (j *Job) saveState(ctx context.Context, args *wire.Save, values []byte) (wire.Saved, error) {
	began := time.Now().Add(-max(0, args.Elapsed.Duration()))
	switch args.To {
	case wire.ToMemory:
		return j.saveToMemory(ctx, args, values, began)
	case wire.ToBoth:
		// Only the first saves to memory can fail a loop, and those it makes apart. The durable one bears the stall.
		_, _ = j.saveToMemory(ctx, args, values, time.Now())
	}
	parts, err := j.stateParts(args, values, j.hasMemory && args.Background && !args.Last)
	if err != nil {
		return wire.Saved{}, j.failSave(ctx, err, false)
	}
	return j.save(ctx, checkpoint.SaveRequest{Status: args.Status, Parts: parts, Async: args.Background, Last: args.Last, Began: began})
}

func (j *Job) stateParts(args *wire.Save, values []byte, mustDetach bool) ([]checkpoint.Part, error) {
	parts, err := j.trainer.StateParts(args, values, mustDetach)
	if len(j.pretrained) > 0 {
		parts = append(parts, trainer.PretrainedPart(j.pretrained))
	}
	return parts, err
}

func (j *Job) saveFolder(ctx context.Context, args *wire.SaveFolder) (wire.Saved, error) {
	folder := trainer.SavedFolderPart(args)
	began := time.Now().Add(-max(0, args.Elapsed.Duration()))
	return j.save(ctx, checkpoint.SaveRequest{Status: args.Status, Parts: []checkpoint.Part{folder}, Async: args.Background, Last: args.Last, Began: began})
}

// failSave takes this rank's turn in a save. In a hurry it does not wait for the other ranks.
func (j *Job) failSave(ctx context.Context, cause error, hurry bool) error {
	j.settleLastSave(ctx)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if hurry {
		cancel()
	}
	_, err := j.saver.Save(ctx, checkpoint.SaveRequest{Parts: []checkpoint.Part{trainer.FailingPart(cause)}})
	return err
}

func (j *Job) save(ctx context.Context, request checkpoint.SaveRequest) (wire.Saved, error) {
	j.settleLastSave(ctx)
	pending, err := j.saver.Save(ctx, request)
	switch {
	case request.Async && pending == nil:
		return wire.Saved{}, j.withUnheard(err)
	case request.Async:
		// An error beside it is an earlier upload's. That save is durable in the cache, and
		// waitForSaves fails if the store still lacks it.
		j.pending = pending
		return wire.Saved{Earlier: wire.NewFailure(j.withUnheard(nil))}, nil
	case err != nil:
		return wire.Saved{}, err
	}
	info, err := pending.WaitLocal(ctx)
	if err != nil {
		return wire.Saved{}, err
	}
	j.saved = new(wire.NewRecord(info))
	return wire.Saved{Checkpoint: j.saved, Uploading: info.Uploading}, nil
}

// settleLastSave waits until the last save is written, and keeps its failure for the trainer.
func (j *Job) settleLastSave(ctx context.Context) {
	if j.pending != nil {
		_, err := j.pending.WaitLocal(ctx)
		j.unheard = errors.Join(j.unheard, err)
	}
	j.pending, j.saved = nil, nil
}

// verdict leaves a save's failure for the next save or wait to report.
func (j *Job) verdict(ctx context.Context, mustWait bool) (wire.Verdict, error) {
	if j.pending != nil && mustWait {
		if err := wait.For(ctx, j.pending.Written()); err != nil {
			return wire.Verdict{}, err
		}
	}
	isFinal := j.pending == nil || wait.IsClosed(j.pending.Written())
	return wire.Verdict{IsFinal: isFinal}, j.saver.Diverged()
}

// withUnheard adds the failures that the trainer has not got, once.
func (j *Job) withUnheard(err error) error {
	err, j.unheard = errors.Join(j.unheard, err), nil
	return err
}

// waitForSaves fails if the last save did. The failures before it are Earlier.
func (j *Job) waitForSaves(ctx context.Context) (wire.Saved, error) {
	var lastErr error
	if j.pending != nil {
		info, err := j.pending.Wait(ctx)
		j.pending, lastErr = nil, err
		if err == nil {
			j.saved = new(wire.NewRecord(info))
		}
	}
	// An abort ends the saves, and so this wait.
	earlier := j.withUnheard(j.saver.Flush(context.WithoutCancel(ctx)))
	return wire.Saved{Checkpoint: j.saved, Earlier: wire.NewFailure(earlier)}, lastErr
}
