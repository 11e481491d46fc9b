package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/wire"
)

func (a *app) restoreCommand() *cobra.Command {
	var options checkpoint.ExtractOptions
	var ranks checkpoint.Ranks
	var noFence bool
	var selector checkpoint.Selector
	var include []string
	cmd := &cobra.Command{
		Use:   "restore ROOT DIR",
		Short: "Write a checkpoint's files to a new or empty folder",
		Long: `Write the newest checkpoint that verifies to a new or empty folder, all or nothing.
A checkpoint of several ranks gets a subfolder for each, unless --rank picks one
or --merge unites them.

A GLOB with a slash is matched against a file's path, and one without against each
name in that path. ** crosses folders.

With --world-size, every rank runs this command and reads only what it needs, and
all get the same checkpoint. That form fences any other writer of ROOT, unless
it is given --no-fence.

A folder that matches a GLOB brings all that is in it. A GLOB that matches nothing is
an error, and so is --include with --world-size. --rank without --world-size reads
every rank's files, so that all ranks fall back to the same checkpoint. A checkpoint
that was saved from Go gets a subfolder for each part.

The folder is built as .ckpt-restore-*, which a SIGKILL can leave behind, and then
renamed. A mount point or the working directory cannot be replaced, so there the
entries move in one by one, after all have verified.

Every file is synced first. For 256 files or more on ext4, XFS or Btrfs, with Linux
5.17 or later, that is one sync of the whole filesystem, which also waits for what
other programs have written there.`,
		Example: `  ckpt restore runs/exp1 resumed/
  ckpt restore s3://bucket/exp1 resumed/ --number 42 --rank 3
  ckpt restore runs/exp1 weights/ --number best=loss:min --include '*.safetensors'`,
		Args: operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			collective := ranks.WorldSize > 1
			if collective && len(include) > 0 {
				return usagef("--include does not go with --world-size; have each rank restore one --number by itself")
			}
			if collective {
				if err := checkRanks(cmd.Flags(), ranks); err != nil {
					return err
				}
			} else if cmd.Flags().Changed("rank") && !options.Merge {
				options.Rank = &ranks.Rank
			}
			store, err := a.open(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			options.Number, err = store.Select(cmd.Context(), selector)
			if err != nil {
				return err
			}
			var info checkpoint.Info
			folder := checkpoint.Part{Name: checkpoint.DirPart, State: checkpoint.Dir{Path: args[1], Merge: options.Merge}}
			switch {
			case !collective:
				info, err = store.ExtractMatching(cmd.Context(), args[1], options, include...)
			case noFence:
				info, err = store.LoadTogether(cmd.Context(), ranks, options.Number, folder)
			default:
				info, err = restoreAsWriter(cmd.Context(), store, ranks, options.Number, folder)
			}
			if err != nil {
				return err
			}
			return a.reportCheckpoint("restored", wire.NewRecord(info))
		},
	}
	addNumberFlag(cmd.Flags(), &selector, "restore checkpoint `N`, with no fallback")
	cmd.Flags().StringArrayVar(&include, "include", nil, "restore, and read, only the files that match `GLOB`; may be repeated")
	cmd.Flags().BoolVar(&options.Merge, "merge", false, "put the files of all ranks in the one folder")
	cmd.Flags().BoolVar(&noFence, "no-fence", false, "with --world-size, let a running job go on saving")
	addRankFlags(cmd.Flags(), &ranks)
	return cmd
}

func restoreAsWriter(ctx context.Context, store checkpoint.Store, ranks checkpoint.Ranks, number int64, folder checkpoint.Part) (checkpoint.Info, error) {
	saver, err := openSaver(ctx, store, checkpoint.Options{Ranks: ranks})
	if err != nil {
		return checkpoint.Info{}, err
	}
	info, err := saver.LoadNumber(ctx, number, folder)
	return info, errors.Join(err, saver.Close())
}
