package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/health"
)

// A choice is the checkpoints that a command reads: the newest so many, or those of the selectors.
// The zero value is the newest that has not diverged.
type choice struct {
	last      int
	selectors []checkpoint.Selector
}

func only(selector checkpoint.Selector) choice {
	return choice{selectors: []checkpoint.Selector{selector}}
}

func (c *choice) setAverage(text string) error {
	*c = choice{}
	if key, count, ok := strings.Cut(text, "="); ok && strings.EqualFold(strings.TrimSpace(key), "last") {
		if c.last, _ = strconv.Atoi(strings.TrimSpace(count)); c.last < 1 {
			return errors.New("write it as last=K, where K is 1 or more")
		}
		return nil
	}
	for item := range strings.SplitSeq(text, ",") {
		selector, err := checkpoint.ParseSelector(item)
		if err != nil {
			return err
		}
		c.selectors = append(c.selectors, selector)
	}
	return nil
}

// numbers returns at least one, oldest first. A lone one may be checkpoint.Newest.
func (c choice) numbers(ctx context.Context, store checkpoint.Store) (numbers []int64, err error) {
	if c.last > 0 {
		return lastSound(ctx, store, c.last)
	}
	if c.selectors == nil {
		number, err := newestUndiverged(ctx, store)
		return []int64{number}, err
	}
	for _, selector := range c.selectors {
		number, err := store.Select(ctx, selector)
		if err == nil && len(c.selectors) > 1 {
			number, err = exactNumber(ctx, store, number)
		}
		if err != nil {
			return nil, err
		}
		if slices.Contains(numbers, number) {
			return nil, usagef("--average names checkpoint %d twice", number)
		}
		numbers = append(numbers, number)
	}
	slices.Sort(numbers)
	return numbers, nil
}

// newestUndiverged returns checkpoint.Newest unless that has diverged, so that a read still follows a prune.
func newestUndiverged(ctx context.Context, store checkpoint.Store) (int64, error) {
	newest, err := store.Inspect(ctx, checkpoint.Newest)
	if err != nil || !newest.Info.Health.Is(health.Diverged) {
		return checkpoint.Newest, err
	}
	infos, err := store.List(ctx)
	if err != nil {
		return 0, err
	}
	for _, info := range slices.Backward(infos) {
		switch {
		case info.Abandoned || info.Problem != nil:
		case info.Health.Is(health.Diverged):
			store.Logger.Warn("passing over a diverged checkpoint; its number takes it all the same", "number", info.Number, "why", info.Health.String())
		default:
			return info.Number, nil
		}
	}
	return 0, fmt.Errorf("%w in every sound checkpoint of %s; a number takes one all the same", checkpoint.ErrDiverged, store.FS)
}

// resumable makes the newest, and no other number, pass over diverged checkpoints as a load does.
func resumable(ctx context.Context, store checkpoint.Store, number int64) (int64, error) {
	if number != checkpoint.Newest {
		return number, nil
	}
	return newestUndiverged(ctx, store)
}

// lastSound passes over the checkpoints that would spoil an average. A loop that heals saves a step twice.
func lastSound(ctx context.Context, store checkpoint.Store, count int) (numbers []int64, err error) {
	infos, err := store.List(ctx)
	if err != nil {
		return nil, err
	}
	var taken checkpoint.Info
	for _, info := range slices.Backward(infos) {
		switch {
		case len(numbers) == count || info.Abandoned:
		case taken.Status.Step > 0 && info.Status.Step == taken.Status.Step && info.Status.Epoch == taken.Status.Epoch:
			store.Logger.Warn("the average takes only the last save of a step", "number", info.Number, "step", info.Status.Step)
		case info.Problem != nil:
			store.Logger.Warn("the average leaves out a damaged checkpoint", "number", info.Number, "error", info.Problem)
		case info.Health.Is(health.Suspect):
			store.Logger.Warn("the average leaves out an unhealthy checkpoint", "number", info.Number, "why", info.Health.String())
		default:
			numbers, taken = append(numbers, info.Number), info
		}
	}
	if len(numbers) < count {
		return nil, fmt.Errorf("%w: --average asks for the last %d, and %s has only %d that can be averaged", checkpoint.ErrNoCheckpoint, count, store.FS, len(numbers))
	}
	slices.Reverse(numbers)
	return numbers, nil
}

// readChoice passes the newest of the chosen checkpoints to read, and the others oldest first.
// It may call read again, so that must print nothing until it has read all.
func (a *app) readChoice(ctx context.Context, root string, chosen choice, read func(newest *checkpoint.Checkpoint, others []*checkpoint.Checkpoint) error) error {
	store, err := a.open(ctx, root)
	if err != nil {
		return err
	}
	numbers, err := chosen.numbers(ctx, store)
	if err != nil {
		return err
	}
	if len(numbers) > 1 {
		store.Progress = nil // several readers would fight over the bar
	}
	var open func(others []*checkpoint.Checkpoint) error
	open = func(others []*checkpoint.Checkpoint) error {
		return store.Read(ctx, numbers[len(others)], func(c *checkpoint.Checkpoint) error {
			if c.Info.Health.Is(health.Minor) {
				store.Logger.Warn("reading an unhealthy checkpoint", "number", c.Info.Number, "why", c.Info.Health.String())
			}
			if len(others) == len(numbers)-1 {
				return read(c, others)
			}
			return open(append(others, c))
		})
	}
	return open(nil)
}
