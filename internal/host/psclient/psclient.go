// Package psclient is the host's job for one Python trainer of a job's parameter servers.
package psclient

import (
	"context"

	"github.com/ckpt/ckpt/internal/host/trainer"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/ps/client"
)

// A Job makes the trainer's calls to the servers.
type Job struct {
	trainer *trainer.Trainer
	client  *client.Client
	// life ends with the trainer, so that no call of a dead one disturbs its successor.
	life   context.Context
	saving *client.Pending
	state  *trainer.TrackedState
}

// Dial starts the job.
func Dial(ctx context.Context, t *trainer.Trainer, args *wire.Dial) (*Job, error) {
	life := t.WhilePresent(ctx)
	c, err := args.Job.Dial(life, args.Trainer, args.Timeout.Duration())
	if err != nil {
		return nil, err
	}
	return &Job{trainer: t, client: c, life: life, state: t.TrackState()}, nil
}

// Serve implements host.Job.
func (j *Job) Serve(_ context.Context, r *wire.Request) (any, error) {
	j.state.Renew()
	switch args := r.Args.(type) {
	case *wire.Borrow:
		return j.trainer.Buffer.Lend(j.life, args.Size)
	case *wire.DescribeTable:
		return j.describe(args)
	case *wire.Pull:
		return nil, j.transfer(args, false)
	case *wire.Push:
		return nil, j.transfer((*wire.Pull)(args), true)
	case *wire.EndDay:
		return j.endDay(args)
	case *wire.Export:
		return j.export(args)
	case *wire.Barrier:
		return nil, j.client.Barrier(j.life)
	case *wire.Track:
		if !args.Stateful {
			return nil, j.client.Track(j.life)
		}
		return nil, j.client.Track(j.life, j.state.Parts()...)
	case *wire.LoadJob:
		if args.Number == 0 {
			return j.resumed(j.client.Load(j.life))
		}
		return j.resumed(j.client.LoadNumber(j.life, args.Number))
	case *wire.Rejoin:
		return j.resumed(j.client.Rejoin(j.life))
	case *wire.EndStep:
		return nil, j.client.EndStep(j.life, args.Status)
	case *wire.Report:
		return nil, j.client.Report(j.life, args.Status)
	case *wire.Finish:
		return nil, j.client.Finish(j.life, args.Status)
	case *wire.SaveJob:
		return j.save(args)
	case *wire.Wait:
		return nil, j.waitForSave()
	}
	return nil, r.Unexpected()
}

func (j *Job) resumed(last client.Checkpoint, err error) (wire.Found, error) {
	j.saving = nil // its session is over, and the load shows whether it was committed
	return wire.Found{Checkpoint: wire.Resumed{Number: last.Number, Status: last.Status}}, err
}

func (j *Job) save(args *wire.SaveJob) (number any, err error) {
	if err := j.waitForSave(); err != nil {
		return nil, err
	}
	if !args.Background {
		return j.client.Save(j.life, args.Status)
	}
	j.saving, err = j.client.SaveAsync(j.life, args.Status)
	return nil, err
}

func (j *Job) waitForSave() error {
	saving := j.saving
	if saving == nil {
		return nil
	}
	j.saving = nil
	return saving.Wait(j.life)
}

// Finish implements host.Job. The servers finish a save by themselves.
func (j *Job) Finish(context.Context) error {
	_ = j.client.Close()
	return nil
}
