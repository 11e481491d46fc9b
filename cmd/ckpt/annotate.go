package main

import (
	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/trainstatus"
)

func (a *app) annotateCommand() *cobra.Command {
	var added trainstatus.Status
	cmd := &cobra.Command{
		Use:   "annotate ROOT N",
		Short: "Add metrics and labels to a committed checkpoint",
		Long: `Add metrics and labels to checkpoint N, replacing those of the same names. It fences
nobody, and --keep-best counts them. ` + selectorHelp + `

Give the trainer --keep-unscored, so that checkpoints last until they are scored.

Once this has succeeded, no prune deletes the checkpoint for lack of the score. The
exit code is 3 if a prune came first, or has already deleted the checkpoint because of
this very score. A checkpoint with a damaged annotation stays under --keep-best, since
its score is unknown.`,
		Example: "  ckpt annotate runs/exp1 42 --metric accuracy=0.91 --label judge=nightly",
		Args:    operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(added.Metrics)+len(added.Labels) == 0 {
				return usagef("say what to add: --metric or --label")
			}
			store, numbers, err := a.openAndSelect(cmd.Context(), args)
			if err != nil {
				return err
			}
			info, err := store.Annotate(cmd.Context(), numbers[0], added.Metrics, added.Labels)
			if err != nil {
				return err
			}
			return a.reportCheckpoint("annotated", wire.NewRecord(info))
		},
	}
	addAnnotationFlags(cmd.Flags(), &added)
	return cmd
}
