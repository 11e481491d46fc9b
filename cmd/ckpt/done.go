package main

import (
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/host/supervise"
	"github.com/ckpt/ckpt/trainstatus"
)

func (a *app) doneCommand() *cobra.Command {
	var status trainstatus.Status
	cmd := &cobra.Command{
		Use:   "done DIR",
		Short: "Under 'ckpt run', commit a finished folder",
		Long: `Tell the 'ckpt run' that started this process to commit a folder, and wait until
it has. The folder may then be changed or deleted.

It refuses a folder that holds the root or the scratch folder. It is also refused if
the restored checkpoint is a state of Python's Saver; the folder CKPT_RESUME then does
not exist.`,
		Example: "  ckpt done out/ --step 1000 --metric loss=0.31",
		Args:    operands,
		RunE: func(_ *cobra.Command, args []string) error {
			// A request to stop reaches the commands of a shell too. The trainer must
			// still learn when its folder is free.
			signal.Ignore(syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
			run := os.Getenv(supervise.RunVar)
			if run == "" {
				return usagef("this process was not started by 'ckpt run' with a ROOT; use 'ckpt commit ROOT DIR'")
			}
			root := strings.TrimPrefix(os.Getenv("CKPT_ROOT"), "file://")
			if _, err := os.Stat(args[0]); err == nil && strings.HasPrefix(root, "/") {
				if err := checkRootIsOutside(fs.Local(root), args[0]); err != nil {
					return err
				}
			}
			saved, err := supervise.Declare(run, args[0], status)
			if err != nil {
				return err
			}
			if saved.Uploading {
				return a.reportCheckpoint("cached", *saved.Checkpoint)
			}
			return a.reportCheckpoint("committed", *saved.Checkpoint)
		},
	}
	addStatusFlags(cmd.Flags(), &status)
	return cmd
}
