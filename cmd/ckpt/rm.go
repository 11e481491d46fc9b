package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/wire"
)

func (a *app) rmCommand() *cobra.Command {
	var options checkpoint.RemoveOptions
	cmd := &cobra.Command{
		Use:   "rm ROOT N...",
		Short: "Delete checkpoints",
		Long: `Delete the given checkpoints, also ones whose manifest is unreadable. It deletes none
if one is pinned, or is the base of a checkpoint that stays.
` + selectorHelp + `

Removing the newest checkpoint fences the writer of ROOT, whose next save may build
on it. That is refused while a writer's cache may hold newer saves. To resume from
an older checkpoint, use 'ckpt rollback', which gives those up and can be undone.

Removing the newest checkpoint also gives up the writer's saves to memory.`,
		Example: "  ckpt rm runs/exp1 41 42 --dry-run",
		Args:    operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			store, numbers, err := a.openAndSelect(cmd.Context(), args)
			if err != nil {
				return err
			}
			removed, err := store.Remove(cmd.Context(), numbers, options)
			if len(removed) == 0 {
				return err
			}
			verb := "removed"
			if options.DryRun {
				verb = "would remove"
			}
			return errors.Join(err, a.report(newRecords(removed), func(t *table) {
				for _, info := range removed {
					t.linef("%s %s", verb, describe(wire.NewRecord(info)))
				}
			}))
		},
	}
	cmd.Flags().BoolVar(&options.DryRun, "dry-run", false, "show what would be deleted, and write nothing")
	return cmd
}
