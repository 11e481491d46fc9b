package main

import (
	"errors"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
)

type leftoverRecord struct {
	Path       string  `json:"path"`
	Bytes      int64   `json:"bytes"`
	AgeSeconds float64 `json:"age_seconds"`
}

func (a *app) freeMemoryCommand() *cobra.Command {
	var isDryRun bool
	cmd := &cobra.Command{
		Use:   "free-memory DIR",
		Short: "Free the saves that killed jobs have left in this host's memory",
		Long: `Free this user's saves to memory in DIR, which is a job's memory_dir. Those of running
jobs stay. A job that is between a crash and its restart then resumes from other hosts
or from the store.

Without this command, the next job that uses DIR frees what is older than an hour.`,
		Example: "  ckpt free-memory /dev/shm/ckpt",
		Args:    operands,
		RunE: func(_ *cobra.Command, args []string) error {
			freed := []leftoverRecord{}
			err := checkpoint.FreeMemory(args[0], func(left checkpoint.Leftover) bool {
				freed = append(freed, leftoverRecord{left.Path, left.Bytes, left.Age.Seconds()})
				return !isDryRun
			})
			if errors.Is(err, fs.ErrNotExist) && len(freed) == 0 {
				return usagef("there is no folder %s", args[0])
			}
			if err != nil {
				return err
			}
			verb := "freed"
			if isDryRun {
				verb = "would free"
			}
			return a.report(freed, func(t *table) {
				for _, left := range freed {
					t.linef("%s %s in %s, last written %v ago", verb, humanize.IBytes(uint64(left.Bytes)), left.Path, time.Duration(left.AgeSeconds)*time.Second)
				}
				if len(freed) == 0 {
					t.linef("no job that has ended has left anything in %s", args[0])
				}
			})
		},
	}
	cmd.Flags().BoolVar(&isDryRun, "dry-run", false, "show what would be freed, and free nothing")
	return cmd
}
