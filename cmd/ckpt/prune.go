package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/wire"
)

func (a *app) pruneCommand() *cobra.Command {
	var policy checkpoint.Policy
	var options checkpoint.PruneOptions
	cmd := &cobra.Command{
		Use:   "prune ROOT",
		Short: "Delete the checkpoints that no rule keeps",
		Long: `Delete the checkpoints that no rule keeps, and what failed saves left behind.
The newest, pinned ones and the bases of kept ones always stay. It verifies the
newest and the best before it deletes any, and is safe beside a training job.

For --keep-best, NaN and missing values rank last. A checkpoint whose manifest is
unreadable stays, since nothing proves that the folder is ckpt's.`,
		Example: `  ckpt prune runs/exp1 --keep-last 3 --dry-run
  ckpt prune runs/exp1 --keep-last 2 --keep-best 1 --best-by loss:min --keep-every 10000`,
		Args: operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			if policy == (checkpoint.Policy{}) {
				return usagef("say what to keep: --keep-last, --keep-best, --keep-every or --keep-within")
			}
			if err := checkKeep(policy); err != nil {
				return err
			}
			store, err := a.open(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			verdicts, err := store.Prune(cmd.Context(), policy, options)
			if err != nil {
				return err
			}
			if len(verdicts) == 0 {
				return errEmpty(store)
			}
			return a.reportVerdicts(verdicts, options.DryRun)
		},
	}
	addKeepFlags(cmd.Flags(), &policy)
	cmd.Flags().BoolVar(&options.DryRun, "dry-run", false, "show the plan, and write nothing")
	cmd.Flags().BoolVar(&options.SkipVerify, "no-verify", false, "trust the newest and the best checkpoint without reading them")
	return cmd
}

func (a *app) reportVerdicts(verdicts []checkpoint.Verdict, dryRun bool) error {
	type verdictRecord struct {
		wire.Record
		Keep    bool     `json:"keep"`
		Reasons []string `json:"reasons"`
	}
	records := make([]verdictRecord, len(verdicts))
	var deleted, freed int64
	var damage error
	for i, v := range verdicts {
		records[i] = verdictRecord{wire.NewRecord(v.Info), len(v.Reasons) > 0, append([]string{}, v.Reasons...)}
		if !records[i].Keep {
			deleted, freed = deleted+1, freed+v.StoredBytes
		} else if errors.Is(v.Problem, checkpoint.ErrCorrupt) {
			damage = errors.Join(damage, v.Problem)
		}
	}
	return errors.Join(damage, a.report(records, func(t *table) {
		t.row("NUMBER", "STEP", "STORED", "ACTION", "WHY")
		for _, r := range records {
			switch {
			case r.Keep && r.UUID == "":
				t.row(r.Number, "?", "?", "keep", strings.Join(r.Reasons, ", "))
			case r.Keep:
				t.row(r.Number, r.Step, size(r.StoredBytes), "keep", strings.Join(r.Reasons, ", "))
			case r.Abandoned:
				t.row(r.Number, r.Step, size(r.StoredBytes), "delete", "abandoned")
			default:
				t.row(r.Number, r.Step, size(r.StoredBytes), "delete", r.Problem)
			}
		}
		if dryRun {
			t.linef("Would delete %d and free %s.", deleted, size(freed))
		} else {
			t.linef("Deleted %d and freed %s.", deleted, size(freed))
		}
	}))
}
