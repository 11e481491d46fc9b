package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/trainstatus"
)

func (a *app) commitCommand() *cobra.Command {
	var status trainstatus.Status
	var options checkpoint.Options
	cmd := &cobra.Command{
		Use:   "commit ROOT DIR",
		Short: "Save a folder as the next checkpoint",
		Long: `Save a folder as the next checkpoint, whole or not at all, and then apply the keep
rules, if any. Symbolic links are followed. It fences any other writer of ROOT.

With --world-size, every rank runs this command on its own folder, and all the
folders are committed as one checkpoint.

It fails, and names the file, on a broken or circular link, a device, a socket, or a
file that changes while it is read.`,
		Example: `  ckpt commit runs/exp1 out/ --step 1000 --metric loss=0.31 --keep-last 3
  ckpt commit s3://bucket/exp1 out/ --step 1000 --rank 2 --world-size 8 --launch job7.1000`,
		Args: operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := errors.Join(checkKeep(options.Keep), checkRanks(cmd.Flags(), options.Ranks)); err != nil {
				return err
			}
			store, err := a.open(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			// A mistyped folder must not fence a running job.
			dir := checkpoint.Dir{Path: args[1]}
			if err := checkRootIsOutside(store.FS, dir.Path); err != nil {
				return err
			}
			if _, err := dir.Capture(cmd.Context(), checkpoint.CaptureRequest{}); err != nil {
				return err
			}
			info, err := saveOnce(cmd.Context(), store, options, status, checkpoint.Part{Name: checkpoint.DirPart, State: dir})
			if err != nil {
				return err
			}
			return a.reportCheckpoint("committed", wire.NewRecord(info))
		},
	}
	addStatusFlags(cmd.Flags(), &status)
	addWriteFlags(cmd.Flags(), &options)
	addRankFlags(cmd.Flags(), &options.Ranks)
	return cmd
}

func saveOnce(ctx context.Context, store checkpoint.Store, options checkpoint.Options, status trainstatus.Status, parts ...checkpoint.Part) (checkpoint.Info, error) {
	options.AllowForeign = true // no training starts here, and the files may be just what is to be stored
	saver, err := openSaver(ctx, store, options)
	if err != nil {
		return checkpoint.Info{}, err
	}
	info, err := saver.SaveCheckpoint(ctx, status, parts...)
	return info, errors.Join(err, saver.Close())
}

// checkRootIsOutside refuses to make each checkpoint hold all the earlier ones.
func checkRootIsOutside(fsys fs.FS, dir string) error {
	local, isLocal := fsys.(*fs.LocalFS)
	dirInfo, err := os.Stat(dir)
	if !isLocal || err != nil {
		return err
	}
	root, err := filepath.Abs(local.String())
	for ; err == nil && root != filepath.Dir(root); root = filepath.Dir(root) {
		if info, err := os.Stat(root); err == nil && os.SameFile(info, dirInfo) {
			return fmt.Errorf("the root %s lies inside %s, the folder to commit; put it elsewhere", local, dir)
		}
	}
	return err
}
