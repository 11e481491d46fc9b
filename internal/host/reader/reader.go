// Package reader is the host's job for a Python Reader. It fences nobody.
package reader

import (
	"context"
	"iter"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/trainer"
	"github.com/ckpt/ckpt/internal/host/wire"
)

// A Job loads from one root, and watches it.
type Job struct {
	trainer *trainer.Trainer
	store   checkpoint.Store
	ranks   checkpoint.Ranks
	closeFS func() error
	// Unlike a save, no work here is worth finishing for a trainer that has gone.
	whilePresent context.Context
	// These are set once the watch has begun.
	nextWatched func() (checkpoint.Info, error, bool)
	stopWatch   func()
}

// Open starts the job.
func Open(ctx context.Context, t *trainer.Trainer, args *wire.OpenReader) (*Job, error) {
	store, closeFS, err := t.OpenStore(ctx, args.Root)
	if err != nil {
		return nil, err
	}
	ranks := checkpoint.Ranks{Rank: args.Rank, WorldSize: args.WorldSize, Launch: args.Launch, Timeout: args.Timeout.Duration()}
	return &Job{trainer: t, store: store, ranks: ranks, closeFS: closeFS, whilePresent: t.WhilePresent(ctx)}, nil
}

// Serve implements host.Job.
func (j *Job) Serve(ctx context.Context, r *wire.Request) (any, error) {
	switch args := r.Args.(type) {
	case *wire.Load:
		return j.trainer.Load(j.whilePresent, args, j.store, j.load)
	case *wire.Reserve:
		return j.trainer.Buffer.Reserve(ctx, args.Size)
	case *wire.Watch:
		return j.watch(args)
	}
	return nil, r.Unexpected()
}

func (j *Job) load(ctx context.Context, number int64, parts ...checkpoint.Part) (checkpoint.Info, error) {
	return j.store.LoadTogether(ctx, j.ranks, number, parts...)
}

func (j *Job) watch(args *wire.Watch) (wire.Found, error) {
	if j.nextWatched == nil {
		options := checkpoint.WatchOptions{After: args.After, Interval: args.Interval.Duration(), Timeout: args.Timeout.Duration()}
		j.nextWatched, j.stopWatch = iter.Pull2(j.store.Watch(j.whilePresent, options))
	}
	info, err, found := j.nextWatched()
	if err != nil || !found {
		return wire.Found{}, err
	}
	return wire.Found{Checkpoint: wire.NewRecord(info)}, nil
}

// Finish implements host.Job.
func (j *Job) Finish(context.Context) error {
	if j.stopWatch != nil {
		j.stopWatch()
	}
	_ = j.closeFS() // nothing was written
	return nil
}
