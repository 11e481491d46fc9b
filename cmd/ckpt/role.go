package main

import (
	"cmp"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/role"
)

type roleRecord struct {
	Kind        role.Kind `json:"kind"`
	Rank        int       `json:"rank"`
	WorldSize   int       `json:"world_size"`
	Launcher    string    `json:"launcher"`
	Launch      string    `json:"launch"`
	LaunchError string    `json:"launch_error,omitempty"`
}

func (a *app) roleCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "role",
		Short:   "Show the rank and launch ID that the environment gives this process",
		Example: "  srun --ntasks 4 ckpt role",
		Args:    operands,
		RunE: func(*cobra.Command, []string) error {
			me, err := role.Detect(role.Options{})
			if err != nil {
				return usageError{err}
			}
			r := roleRecord{Kind: me.Kind, Rank: me.Rank, WorldSize: me.WorldSize, Launcher: me.Launcher}
			r.Launch, err = me.Launch()
			if err != nil {
				r.LaunchError = err.Error()
			}
			return a.report(r, func(t *table) {
				t.linef("%s %d of %d", r.Kind, r.Rank, r.WorldSize)
				t.row("launcher", cmp.Or(r.Launcher, "none"))
				t.row("launch ID", cmp.Or(r.Launch, r.LaunchError, "none needed"))
			})
		},
	}
}

// launcherRanks takes from the environment what the flags of addRankFlags left out.
func launcherRanks(flags *pflag.FlagSet, ranks checkpoint.Ranks) (checkpoint.Ranks, error) {
	given := role.Options{WorldSize: ranks.WorldSize, Launch: ranks.Launch}
	if flags.Changed("rank") {
		given.Rank = &ranks.Rank
	}
	me, err := role.Detect(given)
	if err == nil {
		ranks.Rank, ranks.WorldSize = me.Rank, me.WorldSize
		ranks.Launch, err = me.Launch()
	}
	if err != nil {
		return ranks, usageError{err}
	}
	return ranks, nil
}
