package writer

import (
	"context"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/wait"
)

// copyPatience is how long after a save to memory the trainer can be made to wait for its copies.
const copyPatience = 10 * time.Second

func (j *Job) saveToMemory(ctx context.Context, args *wire.Save, values []byte, began time.Time) (wire.Saved, error) {
	parts, err := j.stateParts(args, values, false)
	if err != nil {
		j.saver.SkipSaveToMemory()
		return wire.Saved{}, err
	}
	j.lastMemorySave = time.Now()
	isAsync := args.Background || args.To == wire.ToBoth
	hasBegun, err := j.saver.SaveToMemory(ctx, checkpoint.SaveRequest{Status: args.Status, Parts: parts, Async: isAsync, Last: args.Last, Began: began})
	return wire.Saved{IsInMemory: hasBegun}, err
}

func (j *Job) memory(ctx context.Context, args *wire.AskMemory) wire.Memory {
	if args.Skip {
		j.saver.SkipSaveToMemory()
	}
	if args.Free {
		j.saver.FreeMemoryAtClose()
	}
	for args.Wait && j.saver.Memory().IsBusy && time.Since(j.lastMemorySave) < copyPatience && ctx.Err() == nil {
		_ = wait.Sleep(ctx, time.Millisecond)
	}
	s := j.saver.Memory()
	return wire.Memory{
		Saved: s.Saved, Skipped: s.Skipped, Failed: s.Failed, Step: s.Step, HasDiverged: s.HasDiverged, NeedsLockstep: s.NeedsLockstep,
		IsBusy: s.IsBusy || !args.Wait && j.trainer.Buffer.IsHeld(),
	}
}
