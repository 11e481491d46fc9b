package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/wire"
)

func (a *app) waitCommand() *cobra.Command {
	var after string
	var timeout time.Duration
	var options checkpoint.WatchOptions
	cmd := &cobra.Command{
		Use:   "wait ROOT",
		Short: "Print the next checkpoint, once there is one",
		Long: `Print the first checkpoint above --after, once there is one. Pass its number to the next
call to see each checkpoint once. The exit code is 3 if the time runs out.

It passes over abandoned checkpoints. If the store is out of reach when the time runs
out, the exit code is 1.`,
		Example: "  ckpt wait runs/exp1 --after 42 --timeout 1h\n  ckpt wait s3://bucket/exp1 --after latest --json",
		Args:    operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			if timeout < 0 || options.Interval <= 0 {
				return usagef("--timeout and --interval must be positive")
			}
			if after != "0" {
				args = append(args, after)
			}
			store, numbers, err := a.openAndSelect(cmd.Context(), args)
			if err != nil {
				return err
			}
			if len(numbers) > 0 {
				options.After, err = exactNumber(cmd.Context(), store, numbers[0])
			}
			if err != nil && !errors.Is(err, checkpoint.ErrNoCheckpoint) {
				return err
			}
			info, err := waitForNext(cmd.Context(), store, options)
			if err != nil {
				return err
			}
			return a.reportCheckpoint("found", wire.NewRecord(info))
		},
	}
	cmd.Flags().StringVar(&after, "after", "0", "wait for one above checkpoint `N`; or latest, step=STEP, best=METRIC:min|max")
	cmd.Flags().DurationVar(&options.Timeout, "timeout", 0, "how long to wait; by default for ever")
	cmd.Flags().DurationVar(&options.Interval, "interval", time.Second, "the pause between two looks at the store")
	return cmd
}

func waitForNext(ctx context.Context, store checkpoint.Store, options checkpoint.WatchOptions) (checkpoint.Info, error) {
	for info, err := range store.Watch(ctx, options) {
		return info, err
	}
	return checkpoint.Info{}, fmt.Errorf("%w above %d in %s after %v", checkpoint.ErrNoCheckpoint, options.After, store.FS, options.Timeout)
}
