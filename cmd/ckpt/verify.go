package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/scan"
	"github.com/ckpt/ckpt/health"
)

type verifyRecord struct {
	Number int64    `json:"number"`
	OK     bool     `json:"ok"`
	Damage []string `json:"damage"`
	// Unhealthy and Diverged are as in wire.Record.
	Unhealthy string `json:"unhealthy,omitempty"`
	Diverged  bool   `json:"diverged,omitempty"`
}

func (a *app) verifyCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "verify ROOT [N]",
		Short: "Read every byte, and name each damaged file",
		Long: `Check checkpoint N, or all of them, against their checksums. It marks a damaged one,
so that no keep rule counts it and no save builds on it. It also works on a read-only store.

It also says which are unhealthy, and scans those that an earlier release has saved. The
exit code is 8 if checkpoint N, or else the newest, has diverged.

Selectors know of damage to the data only once this command, a writer or a prune has
marked it. On a read-only store it warns that it cannot leave the mark.`,
		Example: "  ckpt verify runs/exp1\n  ckpt verify hdfs://namenode:8020/exp1 42",
		Args:    operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			store, numbers, err := a.openAndSelect(cmd.Context(), args)
			if err != nil {
				return err
			}
			if len(numbers) > 0 {
				number, err := exactNumber(cmd.Context(), store, numbers[0])
				if err != nil {
					return err
				}
				return a.verify(cmd.Context(), store, []checkpoint.Info{{Number: number}}, false)
			}
			infos, err := listNonEmpty(cmd.Context(), store)
			if err != nil {
				return err
			}
			return a.verify(cmd.Context(), store, infos, true)
		},
	}
}

func (a *app) verify(ctx context.Context, store checkpoint.Store, infos []checkpoint.Info, all bool) (failure error) {
	records := []verifyRecord{}
	var damaged []string
	var newest verifyRecord
	for len(infos) > 0 {
		info := infos[0]
		infos = infos[1:]
		damage, err := store.Verify(ctx, info.Number)
		var report health.Report
		if err == nil && len(damage) == 0 {
			report, err = healthOf(ctx, store, info.Number)
		}
		if all && errors.Is(err, checkpoint.ErrNoCheckpoint) { // pruned since the listing
			if len(infos) > 0 {
				continue
			}
			// The newest is pruned only in favour of a newer one.
			infos, err = listNonEmpty(ctx, store)
			infos = slices.DeleteFunc(infos, func(other checkpoint.Info) bool { return other.Number <= info.Number })
			failure = errors.Join(failure, err)
			continue
		}
		failure = errors.Join(failure, err)
		if errors.Is(err, checkpoint.ErrIncompatible) {
			continue
		}
		if err != nil {
			break
		}
		records = append(records, verifyRecord{info.Number, len(damage) == 0 && !report.Is(health.Diverged), messages(damage), report.String(), report.Is(health.Diverged)})
		if !info.Abandoned {
			newest = records[len(records)-1]
		}
		if len(damage) > 0 {
			damaged = append(damaged, fmt.Sprint(info.Number))
		}
	}
	if damaged != nil {
		failure = errors.Join(failure, fmt.Errorf("%w: %s; loads fall back to the newest that is sound", checkpoint.ErrCorrupt, strings.Join(damaged, ", ")))
	}
	if newest.Diverged {
		failure = errors.Join(failure, fmt.Errorf("%w in checkpoint %d; loads fall back to the last healthy one, if there is any", checkpoint.ErrDiverged, newest.Number))
	}
	return errors.Join(failure, a.report(records, func(t *table) {
		for _, r := range records {
			switch {
			case r.Diverged:
				t.row(r.Number, "DIVERGED: "+r.Unhealthy)
			case r.Unhealthy != "":
				t.row(r.Number, "UNHEALTHY: "+r.Unhealthy)
			case r.OK:
				t.row(r.Number, "ok")
			}
			for _, damage := range r.Damage {
				t.row(r.Number, damage)
			}
		}
	}))
}

// healthOf scans a checkpoint that has no record of its health, and records what it finds.
func healthOf(ctx context.Context, store checkpoint.Store, number int64) (report health.Report, err error) {
	isNews := false
	err = store.Read(ctx, number, func(c *checkpoint.Checkpoint) (err error) {
		report, isNews = c.Info.Health, !c.Info.Health.Scanned
		if isNews {
			report, err = scan.Checkpoint(ctx, c)
		}
		return err
	})
	if err == nil && isNews {
		if err := store.RecordHealth(ctx, number, report); err != nil {
			store.Logger.Warn("could not record what a scan has found", "number", number, "error", err)
		}
	}
	return report, err
}
