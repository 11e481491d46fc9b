package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/health"
)

func (a *app) lsCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "ls ROOT",
		Short:   "List the checkpoints, oldest first",
		Example: "  ckpt ls runs/exp1\n  ckpt ls s3://bucket/exp1 --json",
		Args:    operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			store, err := a.open(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			infos, err := listNonEmpty(cmd.Context(), store)
			if err != nil && !errors.Is(err, checkpoint.ErrNoCheckpoint) {
				return err
			}
			return errors.Join(err, a.report(newRecords(infos), func(t *table) { listTable(t, infos) }))
		},
	}
}

// listNonEmpty is List, with ErrNoCheckpoint for an empty store.
func listNonEmpty(ctx context.Context, store checkpoint.Store) ([]checkpoint.Info, error) {
	infos, err := store.List(ctx)
	if err == nil && len(infos) == 0 {
		err = errEmpty(store)
	}
	return infos, err
}

func errEmpty(store checkpoint.Store) error {
	return fmt.Errorf("%w in %s; a root is the folder that holds the numbered ckpt-* folders", checkpoint.ErrNoCheckpoint, store.FS)
}

func listTable(t *table, infos []checkpoint.Info) {
	for i, info := range infos {
		if i == 0 {
			t.row("NUMBER", "STEP", "EPOCH", "SIZE", "STORED", "AGE", "NOTES")
		}
		if info.UUID == "" {
			t.row(info.Number, "?", "?", "?", "?", "?", notes(info))
			continue
		}
		t.row(info.Number, info.Status.Step, info.Status.Epoch, size(info.Bytes), size(info.StoredBytes), humanize.Time(info.Time), notes(info))
	}
	if len(infos) > 0 {
		bytes, stored := totalBytes(infos)
		t.linef("%s of %s in all, stored in %s", english.Plural(len(infos), "checkpoint", ""), size(bytes), size(stored))
	}
}

func totalBytes(infos []checkpoint.Info) (bytes, stored int64) {
	for _, info := range infos {
		bytes, stored = bytes+info.Bytes, stored+info.StoredBytes
	}
	return bytes, stored
}

func notes(info checkpoint.Info) string {
	var notes []string
	add := func(wanted bool, note string) {
		if wanted {
			notes = append(notes, note)
		}
	}
	add(errors.Is(info.Problem, checkpoint.ErrCorrupt), "DAMAGED")
	add(errors.Is(info.Problem, checkpoint.ErrIncompatible), "NEWER FORMAT")
	add(info.Health.Is(health.Diverged), "DIVERGED")
	add(info.Health.Is(health.Minor) && !info.Health.Is(health.Diverged), "UNHEALTHY")
	add(info.Abandoned, "abandoned")
	add(info.Pinned, "pinned")
	add(info.WorldSize > 1, fmt.Sprint(info.WorldSize, " ranks"))
	add(len(info.Ancestors) > 0, fmt.Sprint("builds on ", info.Ancestors))
	add(len(info.Status.Metrics) > 0, pairs(info.Status.Metrics, "%.6g"))
	return strings.Join(notes, ", ")
}
