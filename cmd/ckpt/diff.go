package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/convert"
)

func (a *app) diffCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "diff ROOT A [ROOT2] B",
		Short: "Show what changed between two checkpoints",
		Long: `Show what changed from checkpoint A to checkpoint B, which is of ROOT2 if that is
given: the status, plain values, files, tensors and table rows. For tensors it gives
the largest absolute change, the relative change (the L2 norm of the change over that
of A) and any new NaNs and infinities.

The exit code is 0 whether or not they differ.

For a sparse table, the figures cover weights and embeddings, not counters or
optimizer state. The relative change is left out if A is all zeros. Tensors whose type
changed are compared by value. Floats of 8 bits or fewer, except F8_E4M3 and F8_E5M2,
are compared as bytes.

A change of a plain value that the first rank does not share starts with rank-N/. If
only one side is a Python state, its model.w is compared with the other side's tensor
w in the part "model".`,
		Example: "  ckpt diff runs/exp1 41 42\n  ckpt diff runs/base latest runs/tuned latest",
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) < 4 {
				return operands(&cobra.Command{Use: "diff ROOT A B"}, args)
			}
			return operands(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := cmd.Context()
			split := len(args)
			if split == 4 {
				split = 2
			}
			store, numbers, err := a.openAndSelect(ctx, args[:split])
			other, later := store, numbers
			if err == nil && split < len(args) {
				other, later, err = a.openAndSelect(ctx, args[split:])
			}
			if err != nil {
				return err
			}
			store.Progress, other.Progress = nil, nil // two readers at once would fight over the bar
			return store.Read(ctx, numbers[0], func(from *checkpoint.Checkpoint) error {
				return other.Read(ctx, later[len(later)-1], func(to *checkpoint.Checkpoint) error {
					diff, err := convert.Compare(ctx, from, to)
					if err != nil {
						return err
					}
					return a.report(diff, func(t *table) { printDiff(t, diff) })
				})
			})
		},
	}
}

func printDiff(t *table, d *convert.Diff) {
	if d.Empty() {
		t.linef("checkpoints %d and %d hold the same", d.From, d.To)
		return
	}
	for _, c := range d.Status {
		t.row("status", c.Kind, c.Name, transition(c))
	}
	for _, c := range d.Parts {
		t.row("part", c.Kind, c.Name, transition(c))
	}
	for _, c := range d.Files {
		t.row("file", c.Kind, c.Name, transition(c))
	}
	for _, c := range d.Values {
		t.row("value", c.Kind, c.Name, transition(c))
	}
	for _, c := range d.Tensors {
		facts := []string{transition(c.Change)}
		if c.Drift != nil && c.Drift.Values > 0 {
			facts = append(facts, fmt.Sprintf("%d of %d values differ", c.Drift.Changed, c.Drift.Values))
		}
		t.row("tensor", c.Kind, c.Name, strings.Join(append(facts, driftFacts(c.Drift, "")...), "; "))
	}
	for _, c := range d.Tables {
		rows := fmt.Sprintf("rows: %d added, %d removed, %d changed, %d same", c.AddedRows, c.RemovedRows, c.ChangedRows, c.SameRows)
		where := ""
		if c.LargestKey != nil {
			where = fmt.Sprint(" at key ", *c.LargestKey)
		}
		t.row("table", c.Kind, c.Name, strings.Join(append([]string{transition(c.Change), rows}, driftFacts(&c.Drift, where)...), "; "))
	}
	t.linef("unchanged: %s, %s, %s",
		english.Plural(d.SameFiles, "file", ""), english.Plural(d.SameTensors, "tensor", ""), english.Plural(d.SameTables, "table", ""))
}

// transition describes the sides of a change, once if they look alike.
func transition(c convert.Change) string {
	if c.Kind != convert.Changed || c.Before == c.After {
		return shorten(cmp.Or(c.After, c.Before))
	}
	return shorten(c.Before) + " -> " + shorten(c.After)
}

func driftFacts(d *convert.Drift, whereLargest string) (facts []string) {
	if d == nil {
		return nil
	}
	if d.Largest > 0 {
		facts = append(facts, fmt.Sprintf("largest %.4g%s", d.Largest, whereLargest))
	}
	if d.Largest > 0 && d.Relative != nil {
		facts = append(facts, fmt.Sprintf("relative %.4g", *d.Relative))
	}
	if d.NewNaNs > 0 {
		facts = append(facts, english.Plural(int(d.NewNaNs), "new NaN", "new NaNs"))
	}
	if d.NewInfs > 0 {
		facts = append(facts, english.Plural(int(d.NewInfs), "new infinity", "new infinities"))
	}
	return facts
}
