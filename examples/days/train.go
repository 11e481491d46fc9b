package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/examples/internal/criteo"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/server"
	"github.com/ckpt/ckpt/trainstatus"
)

const passesPerDay, batchSize = 4, 16

// A result is how a day ended.
type result struct {
	checkpoint int64
	auc        float64
}

// A job is one day's run of a server and a trainer.
type job struct {
	*client.Client
	status trainstatus.Status
	front  *frontEnd
	result
}

// trainDay resumes, saves after each pass, and shrinks the tables at the end.
func trainDay(ctx context.Context, root fs.FS, tables map[string]ps.SparseConfig, day int, examples []criteo.Example, front *frontEnd) (_ result, err error) {
	// Two days of checkpoints stay, so that a bad day can be rolled back.
	saves := checkpoint.Options{Deltas: true, Keep: checkpoint.Policy{Last: 2 * (passesPerDay + 1)}}
	s, err := server.Open(ctx, root, server.Options{Sparse: tables, Checkpoints: saves})
	if err != nil {
		return result{}, err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	c, err := client.InProcess(ctx, s, client.Options{})
	if err != nil {
		return result{}, err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	last, err := c.Load(ctx)
	if err != nil {
		return result{}, err
	}

	j := &job{Client: c, status: last.Status, front: front}
	j.status.Epoch = int64(day)
	for pass := range slices.Chunk(examples, (len(examples)+passesPerDay-1)/passesPerDay) {
		if err := j.trainPass(ctx, pass); err != nil {
			return result{}, err
		}
	}
	deleted, err := j.endDay(ctx, tables, day)
	if err == nil {
		fmt.Printf("day %d: checkpoint %d, step %d, %d rows deleted, AUC %.4f\n", day+1, j.checkpoint, j.status.Step, deleted, j.auc)
	}
	return j.result, err
}

func (j *job) trainPass(ctx context.Context, pass []criteo.Example) error {
	for batch := range slices.Chunk(pass, batchSize) {
		j.status.Step++
		if err := errors.Join(trainBatch(ctx, j.Client, batch), j.EndStep(ctx, j.status)); err != nil {
			return err
		}
	}
	return j.publish(ctx)
}

func (j *job) endDay(ctx context.Context, tables map[string]ps.SparseConfig, day int) (deleted int64, _ error) {
	for name := range tables {
		table, err := j.Sparse(name)
		if err != nil {
			return 0, err
		}
		count, _, err := table.EndDay(ctx, firstDay.AddDate(0, 0, day))
		if err != nil {
			return 0, err
		}
		deleted += count
	}
	return deleted, j.publish(ctx)
}

// publish saves, and has the replica score the test set once it is at that version.
func (j *job) publish(ctx context.Context) (err error) {
	j.checkpoint, err = j.Save(ctx, j.status)
	if err == nil {
		err = j.front.expect(ctx, j.checkpoint, j.Client)
	}
	if err == nil {
		j.auc, err = j.front.score(ctx, j.checkpoint)
	}
	return err
}
