package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
)

func (a *app) pinCommand() *cobra.Command {
	return a.pinningCommand("pin", "Exempt a checkpoint from pruning", checkpoint.Store.Pin)
}

func (a *app) unpinCommand() *cobra.Command {
	return a.pinningCommand("unpin", "Let a pinned checkpoint be pruned again", checkpoint.Store.Unpin)
}

func (a *app) pinningCommand(verb, short string, act func(checkpoint.Store, context.Context, int64) error) *cobra.Command {
	return &cobra.Command{
		Use:     verb + " ROOT N",
		Short:   short,
		Example: "  ckpt " + verb + " runs/exp1 42",
		Args:    operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			store, numbers, err := a.openAndSelect(cmd.Context(), args)
			if err != nil {
				return err
			}
			number, err := resumable(cmd.Context(), store, numbers[0])
			if err == nil {
				number, err = exactNumber(cmd.Context(), store, number)
			}
			if err != nil {
				return err
			}
			if err := act(store, cmd.Context(), number); err != nil {
				return err
			}
			result := map[string]any{"number": number, "pinned": verb == "pin"}
			return a.report(result, func(t *table) { t.linef("%sned checkpoint %d", verb, number) })
		},
	}
}
