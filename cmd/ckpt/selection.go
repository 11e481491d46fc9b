package main

import (
	"context"
	"slices"

	"github.com/spf13/pflag"

	"github.com/ckpt/ckpt/checkpoint"
)

const selectorHelp = "N is a number, latest, healthy, step=STEP or best=METRIC:min (or :max)."

// addNumberFlag defines --number, which is the newest unless given.
func addNumberFlag(flags *pflag.FlagSet, selector *checkpoint.Selector, usage string) {
	flags.Func("number", usage+"; or latest, healthy, step=STEP, best=METRIC:min|max", func(text string) (err error) {
		*selector, err = checkpoint.ParseSelector(text)
		return err
	})
}

// openAndSelect opens the root in args[0], and returns the numbers that the other args pick.
// "latest" stays checkpoint.Newest.
func (a *app) openAndSelect(ctx context.Context, args []string) (store checkpoint.Store, numbers []int64, err error) {
	selectors := make([]checkpoint.Selector, len(args)-1)
	for i, text := range args[1:] {
		selectors[i], err = checkpoint.ParseSelector(text)
		if err != nil {
			return store, nil, usageError{err}
		}
	}
	store, err = a.open(ctx, args[0])
	if err != nil {
		return store, nil, err
	}
	for _, selector := range selectors {
		number, err := store.Select(ctx, selector)
		if err != nil {
			return store, nil, err
		}
		numbers = append(numbers, number)
	}
	return store, numbers, nil
}

// exactNumber replaces checkpoint.Newest by the number that it stands for now.
func exactNumber(ctx context.Context, store checkpoint.Store, number int64) (int64, error) {
	if number != checkpoint.Newest {
		return number, nil
	}
	infos, err := store.List(ctx)
	if err != nil {
		return 0, err
	}
	for _, info := range slices.Backward(infos) {
		if !info.Abandoned {
			return info.Number, nil
		}
	}
	return 0, errEmpty(store)
}

// optional returns the first of numbers, or else checkpoint.Newest.
func optional(numbers []int64) int64 {
	if len(numbers) == 0 {
		return checkpoint.Newest
	}
	return numbers[0]
}
