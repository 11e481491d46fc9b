package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/convert"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/tensor"
)

type partRecord struct {
	Name    string         `json:"name"`
	Kind    string         `json:"kind"`
	Files   []fileRecord   `json:"files"`
	Tensors []tensorRecord `json:"tensors,omitempty"`
	Table   *ps.Stored     `json:"table,omitempty"`
	// Problem says why its tensors or table could not be described.
	Problem string `json:"problem,omitempty"`
	// Notes tells of tensor files that were passed over.
	Notes []string `json:"notes,omitempty"`
}

type fileRecord struct {
	Name  string `json:"name"`
	Rank  int    `json:"rank"`
	Bytes int64  `json:"bytes"`
}

type tensorRecord struct {
	Name  string       `json:"name"`
	DType tensor.DType `json:"dtype"`
	Shape []int64      `json:"shape"`
	Bytes int64        `json:"bytes"`
}

func (a *app) showCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "show ROOT [N]",
		Short:   "Describe a checkpoint: status, parts, files, tensors and tables",
		Long:    "Describe checkpoint N, or the newest. It reads headers only; 'ckpt verify' reads all.",
		Example: "  ckpt show runs/exp1\n  ckpt show runs/exp1 42 --json",
		Args:    operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			store, numbers, err := a.openAndSelect(cmd.Context(), args)
			if err != nil {
				return err
			}
			store.Progress = nil
			return a.show(cmd.Context(), store, optional(numbers))
		},
	}
}

func (a *app) show(ctx context.Context, store checkpoint.Store, number int64) error {
	var info checkpoint.Info
	var parts []partRecord
	var failure error
	err := store.Read(ctx, number, func(c *checkpoint.Checkpoint) error {
		info = c.Info
		parts, failure = describeParts(ctx, c)
		return failure
	})
	// A checkpoint whose parts have problems is shown all the same, unless it is gone.
	if !errors.Is(err, failure) {
		return err
	}
	result := struct {
		wire.Record
		Parts []partRecord `json:"parts"`
	}{wire.NewRecord(info), parts}
	return errors.Join(failure, a.report(result, func(t *table) {
		showStatus(t, info)
		for _, part := range parts {
			showPart(t, part)
		}
	}))
}

func describeParts(ctx context.Context, c *checkpoint.Checkpoint) (parts []partRecord, failure error) {
	parts = []partRecord{}
	for _, name := range c.Parts() {
		part, err := describePart(ctx, name, c.Source(name))
		if err != nil {
			part.Problem = err.Error()
		}
		// A committed folder may well hold tensor files that do not form one model.
		if !errors.Is(err, checkpoint.ErrIncompatible) {
			failure = errors.Join(failure, err)
		}
		parts = append(parts, part)
	}
	return parts, failure
}

func describePart(ctx context.Context, name string, src *checkpoint.Source) (part partRecord, err error) {
	part = partRecord{Name: name, Kind: src.Shares[0].Kind, Files: []fileRecord{}}
	for _, share := range src.Shares {
		for _, file := range share.Files {
			part.Files = append(part.Files, fileRecord{file.Name(), share.Rank, file.Size()})
		}
	}
	if tableformat.IsTable(src) {
		part.Table, err = ps.OpenStored(src)
		return part, err
	}
	tensors, notes, err := convert.ListTensors(ctx, name, src)
	for _, t := range tensors {
		part.Tensors = append(part.Tensors, tensorRecord{t.Name, tensor.DType(t.DType), append([]int64{}, t.Shape...), t.Size})
	}
	part.Notes = notes
	return part, err
}

func showStatus(t *table, info checkpoint.Info) {
	status := info.Status
	t.row("checkpoint", info.Number)
	t.row("path", info.Path)
	t.row("uuid", info.UUID)
	t.row("saved", info.Time.Local().Format(time.DateTime+" MST")+", "+humanize.Time(info.Time))
	t.row("size", size(info.Bytes)+", stored in "+size(info.StoredBytes))
	if info.SaveTime > 0 {
		t.row("took", duration(info.SaveTime)+", and held up training for "+duration(info.Stall))
	}
	if info.Origin.Number > 0 {
		t.row("copied from", fmt.Sprintf("checkpoint %d of %s", info.Origin.Number, info.Origin.Root))
	}
	t.row("step", status.Step)
	t.row("epoch", status.Epoch)
	t.row("position", status.Position)
	t.row("examples", status.Examples)
	info.Status.Metrics = nil // they get a row of their own
	for _, row := range [][2]string{{"metrics", pairs(status.Metrics, "%v")}, {"labels", pairs(status.Labels, "%s")}, {"notes", notes(info)}, {"unhealthy", info.Health.String()}} {
		if row[1] != "" {
			t.row(row[0], row[1])
		}
	}
}

func showPart(t *table, part partRecord) {
	t.row()
	t.linef("part %s (%s)", part.Name, part.Kind)
	if part.Table != nil {
		t.linef("  %s", part.Table)
	}
	if part.Problem != "" {
		t.linef("  %s", part.Problem)
	}
	for _, note := range part.Notes {
		t.linef("  %s", note)
	}
	for i, file := range part.Files {
		if i == 0 {
			t.row("", "FILE", "RANK", "SIZE")
		}
		t.row("", file.Name, file.Rank, size(file.Bytes))
	}
	for i, one := range part.Tensors {
		if i == 0 {
			t.row()
			t.row("", "TENSOR", "DTYPE", "SHAPE", "SIZE")
		}
		t.row("", one.Name, one.DType, one.Shape, size(one.Bytes))
	}
}
