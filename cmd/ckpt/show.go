package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/convert"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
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
	Values  []valueRecord  `json:"values,omitempty"`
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

type valueRecord struct {
	Path  string `json:"path"`
	Value any    `json:"value"`
}

type showOptions struct {
	rank  int
	match []string
}

func (a *app) showCommand() *cobra.Command {
	var options showOptions
	cmd := &cobra.Command{
		Use:   "show ROOT [N]",
		Short: "Describe a checkpoint: status, parts, files, plain values, tensors and tables",
		Long: `Describe checkpoint N, or the newest. It reads only headers and one rank's plain
values; 'ckpt verify' reads all. In a pattern, * is any text and ? is any character.

A pattern may fit NAME or PART/NAME, and it is an error if nothing fits. Values are
printed as JSON, and cut at 80 characters unless --json is given.`,
		Example: "  ckpt show runs/exp1\n  ckpt show runs/exp1 --match '*.lr' --match 'data.*'\n  ckpt show runs/exp1 42 --json",
		Args:    operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			store, numbers, err := a.openAndSelect(cmd.Context(), args)
			if err != nil {
				return err
			}
			store.Progress = nil
			return a.show(cmd.Context(), store, optional(numbers), options)
		},
	}
	cmd.Flags().StringArrayVar(&options.match, "match", nil, "show only the values, tensors and files that fit this `PATTERN`; may be repeated")
	addCountFlag(cmd.Flags(), &options.rank, "rank", 0, "show the plain values of this `RANK` instead of the first")
	return cmd
}

func (a *app) show(ctx context.Context, store checkpoint.Store, number int64, options showOptions) error {
	var info checkpoint.Info
	var parts []partRecord
	var failure error
	err := store.Read(ctx, number, func(c *checkpoint.Checkpoint) error {
		info = c.Info
		if options.rank >= max(1, info.WorldSize) {
			return usagef("checkpoint %d has no rank %d; its last is %d", info.Number, options.rank, info.WorldSize-1)
		}
		parts, failure = describeParts(ctx, c, options.rank)
		return failure
	})
	// A checkpoint whose parts have problems is shown all the same, unless it is gone.
	if !errors.Is(err, failure) {
		return err
	}
	if len(options.match) > 0 {
		if parts = filterParts(parts, convert.Matcher(options.match...)); len(parts) == 0 {
			return fmt.Errorf("nothing in checkpoint %d matches %q", info.Number, options.match)
		}
	}
	result := struct {
		wire.Record
		Parts []partRecord `json:"parts"`
	}{wire.NewRecord(info), parts}
	return errors.Join(failure, a.report(result, func(t *table) {
		if len(options.match) == 0 {
			showStatus(t, info)
		} else {
			t.linef("checkpoint %d (step %d)", info.Number, info.Status.Step)
		}
		for _, part := range parts {
			showPart(t, part)
		}
	}))
}

func describeParts(ctx context.Context, c *checkpoint.Checkpoint, rank int) (parts []partRecord, failure error) {
	parts = []partRecord{}
	for _, name := range c.Parts() {
		part, err := describePart(ctx, name, c.Source(name))
		if err == nil {
			part.Values, err = listValues(ctx, name, c.Source(name), rank)
		}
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

// listValues takes the first share if that rank saved none, as a load does.
func listValues(ctx context.Context, part string, src *checkpoint.Source, rank int) (records []valueRecord, err error) {
	own := slices.IndexFunc(src.Shares, func(share *checkpoint.Share) bool { return share.Rank == rank })
	values, err := pystate.ReadValues(ctx, part, src.Shares[max(own, 0)])
	for _, path := range slices.Sorted(maps.Keys(values)) {
		records = append(records, valueRecord{path, values[path]})
	}
	return records, err
}

// filterParts keeps what fits as NAME or as PART/NAME, and every problem.
func filterParts(parts []partRecord, fits func(string) bool) (kept []partRecord) {
	for _, part := range parts {
		isOut := func(name string) bool { return !fits(name) && !fits(part.Name+"/"+name) }
		part.Files = slices.DeleteFunc(part.Files, func(f fileRecord) bool { return isOut(f.Name) })
		part.Values = slices.DeleteFunc(part.Values, func(v valueRecord) bool { return isOut(v.Path) })
		part.Tensors = slices.DeleteFunc(part.Tensors, func(t tensorRecord) bool { return isOut(t.Name) })
		if len(part.Files)+len(part.Values)+len(part.Tensors) > 0 || part.Problem != "" || part.Table != nil && fits(part.Name) {
			kept = append(kept, part)
		}
	}
	return kept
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
	heading := func(cells ...any) {
		if len(part.Files) > 0 {
			t.row()
		}
		t.row(cells...)
	}
	for i, value := range part.Values {
		if i == 0 {
			heading("", "PATH", "VALUE")
		}
		t.row("", value.Path, shorten(pystate.Text(value.Value)))
	}
	for i, one := range part.Tensors {
		if i == 0 {
			heading("", "TENSOR", "DTYPE", "SHAPE", "SIZE")
		}
		t.row("", one.Name, one.DType, one.Shape, size(one.Bytes))
	}
}

// shorten leaves the whole of a long value to --json.
func shorten(text string) string {
	if start := fmt.Sprintf("%.80s", text); start != text {
		return start + "..."
	}
	return text
}
