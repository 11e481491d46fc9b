package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/dataset"
	"github.com/ckpt/ckpt/examples/internal/criteo"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/ps/client"
)

// With -slots, each file of a folder is one pass, and the last is the test set.

func slotOptions() dataset.Options {
	options := dataset.Options{Dense: []dataset.Dense{{Name: "click", Width: 1}, {Name: "dense_feature", Width: criteo.Counts}}, BatchSize: batchSize, Seed: 1}
	for slot := range criteo.Slots {
		options.Sparse = append(options.Sparse, strconv.Itoa(slot+1))
	}
	return options
}

// findPasses lists the passes of all epochs, and reads the test set.
func (j *job) findPasses(ctx context.Context) error {
	_, names, err := fs.ListNames(ctx, j.slotFiles, ".")
	if err != nil {
		return err
	}
	names = slices.DeleteFunc(names, func(name string) bool { return strings.HasPrefix(name, ".") || strings.HasPrefix(name, "_") })
	if len(names) < 2 {
		return fmt.Errorf("%s has %d files, and needs one to train on and one to test on", j.slotFiles, len(names))
	}
	files := slices.Collect(slices.Chunk(names, 1))
	j.passes = slices.Repeat(files[:len(files)-1], int(j.epochs))

	feed, err := dataset.New(j.slotFiles, files[len(files)-1:], slotOptions())
	if err != nil {
		return err
	}
	defer feed.Close()
	if err := feed.BeginPass(ctx); err != nil {
		return err
	}
	for batch, ok := feed.Next(); ok; batch, ok = feed.Next() {
		examples, err := examplesOf(batch)
		if err != nil {
			return err
		}
		j.test = append(j.test, examples...)
	}
	return nil
}

// examplesOf gives an empty slot the padding key, 0.
func examplesOf(batch dataset.Batch) ([]criteo.Example, error) {
	examples := make([]criteo.Example, batch.Len)
	for i := range examples {
		examples[i].Click = batch.Dense[0][i]
		copy(examples[i].Counts[:], batch.Dense[1][i*criteo.Counts:])
	}
	for slot, keys := range batch.Keys {
		for i, count := range batch.Lengths[slot] {
			if count > 1 {
				return nil, fmt.Errorf("an example has %d keys in slot %d, and this model takes one", count, slot+1)
			}
			copy(examples[i].Keys[slot:], keys[:count])
			keys = keys[count:]
		}
	}
	return examples, nil
}

// trainOnFeed resumes, and saves after each pass. The feed's position is in the checkpoint.
func (t *trainer) trainOnFeed(ctx context.Context) (resumed client.Checkpoint, number int64, err error) {
	options := slotOptions()
	options.Worker, options.Workers = t.lane, t.lanes
	if t.embeds && t.cache != "" {
		options.Cache = t.embeddings.cache
	}
	feed, err := dataset.New(t.slotFiles, t.passes, options)
	if err != nil {
		return resumed, 0, err
	}
	defer feed.Close()
	if err := t.client.Track(ctx, checkpoint.Part{Name: "feed", State: feed}); err != nil {
		return resumed, 0, err
	}
	resumed, err = t.load(ctx)
	number, status := resumed.Number, resumed.Status
	for err == nil && !feed.Done() {
		var steps int64
		steps, err = t.passFromFeed(ctx, feed)
		if err == nil {
			status.Step += steps
			number, err = t.client.Save(ctx, status)
		}
	}
	return resumed, number, err
}

func (t *trainer) passFromFeed(ctx context.Context, feed *dataset.Feed) (steps int64, _ error) {
	if err := feed.BeginPass(ctx); err != nil {
		return 0, err
	}
	for batch, ok := feed.Next(); ok; batch, ok = feed.Next() {
		examples, err := examplesOf(batch)
		if err != nil {
			return 0, err
		}
		if err := t.step(ctx, examples); err != nil {
			return 0, err
		}
		if err := t.client.Barrier(ctx); err != nil {
			return 0, err
		}
		steps++
	}
	return steps, feed.EndPass(ctx)
}
