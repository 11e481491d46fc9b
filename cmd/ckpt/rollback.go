package main

import (
	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/wire"
)

func (a *app) rollbackCommand() *cobra.Command {
	var options checkpoint.RollbackOptions
	cmd := &cobra.Command{
		Use:   "rollback ROOT N",
		Short: "Make every restart resume from an older checkpoint",
		Long: `Make every restart resume from checkpoint N. It verifies N, fences the writer of ROOT
and copies no data. ` + selectorHelp + `

The checkpoints after N are abandoned: nothing resumes from them, and the next prune
deletes those that are not pinned. Until then, roll back to one of them to undo this.

A rollback uses up one number. If it fails or is killed, restarts resume either from N
or from where they did before, cached saves included.`,
		Example: "  ckpt rollback runs/exp1 42\n  ckpt rollback s3://bucket/exp1 step=18000 --dry-run",
		Args:    operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			store, numbers, err := a.openAndSelect(cmd.Context(), args)
			if err != nil {
				return err
			}
			result, err := store.Rollback(cmd.Context(), numbers[0], options)
			if err != nil {
				return err
			}
			return a.reportRollback(result, options.DryRun)
		},
	}
	cmd.Flags().BoolVar(&options.DryRun, "dry-run", false, "show what would be abandoned, and write nothing")
	cmd.Flags().BoolVar(&options.SkipVerify, "no-verify", false, "trust checkpoint N without reading it")
	return cmd
}

func (a *app) reportRollback(result checkpoint.RolledBack, dryRun bool) error {
	report := struct {
		wire.Record
		Abandons []wire.Record `json:"abandons"`
	}{wire.NewRecord(result.To), newRecords(result.Abandoned)}
	rolled, abandoned := "rolled", "abandoned"
	if dryRun {
		rolled, abandoned = "would roll", "would abandon"
	}
	return a.report(report, func(t *table) {
		t.linef("%s back to checkpoint %d (step %d)", rolled, result.To.Number, result.To.Status.Step)
		for _, info := range result.Abandoned {
			t.linef("%s checkpoint %d (step %d)", abandoned, info.Number, info.Status.Step)
		}
		if n := len(result.Abandoned); n > 0 && !dryRun {
			t.linef("to undo this before the next prune, roll back to %d", result.Abandoned[n-1].Number)
		}
	})
}
