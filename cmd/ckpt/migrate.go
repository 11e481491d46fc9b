package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/serve"
	"github.com/ckpt/ckpt/internal/host/wire"
	"github.com/ckpt/ckpt/ps/migrate"
)

func (a *app) migrateCommand() *cobra.Command {
	var file, from string
	var selector checkpoint.Selector
	options := migrate.Options{Fill: map[string][]string{}}
	cmd := &cobra.Command{
		Use:   "migrate ROOT",
		Short: "Write a checkpoint that fits changed tables",
		Long: `Write the next checkpoint of ROOT so that it fits the tables in a server's configuration.
New tables start fresh, weights are kept where they still fit, and optimizer state is
reset only where it must be. Stop the job first: this fences it.

The old checkpoint stays until a prune, and 'ckpt rollback' to it undoes the migration.

A server whose file lacks a stored table warns, and pins the last checkpoint that
holds the table. --drop releases that pin. If the table is configured again, migrate
brings it back from there, and a later migrate releases the pin once no rollback could
need it.

--from keeps the trainers' own state and the last ended day. To drop a Python
trainer's state, drop both of its parts, such as trainer-00000.tensors and
trainer-00000.values.`,
		Example: `  ckpt migrate runs/ctr --config serve.yaml --dry-run
  ckpt migrate runs/ctr --config serve.yaml --drop old_items --reset users
  ckpt migrate runs/ctr2 --config serve.yaml --from runs/ctr`,
		Args: operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			if file == "" {
				return usagef("--config is missing")
			}
			config, err := serve.ReadConfig(file)
			if err != nil {
				return err
			}
			options.Dense, options.Compress, options.Logger = config.Dense, config.Compress, a.logger()
			options.Sparse, err = config.SparseTables()
			if err != nil {
				return err
			}
			for name, table := range options.Sparse {
				table.Memory, table.Disk = 0, nil // rows only stream through this machine
				options.Sparse[name] = table
			}
			store, err := a.open(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			source := store
			if from != "" {
				source, err = a.open(cmd.Context(), from)
				options.From = source.FS
			}
			if err == nil {
				options.Number, err = source.Select(cmd.Context(), selector)
			}
			if err != nil {
				return err
			}
			result, err := migrate.Run(cmd.Context(), store.FS, options)
			if err != nil {
				return err
			}
			return a.reportMigration(result, options.DryRun)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&file, "config", "", "the server's YAML or JSON `FILE`, which describes the tables")
	flags.StringVar(&from, "from", "", "start a new job in ROOT, at step 0, from this `OTHER` root")
	addNumberFlag(flags, &selector, "start from checkpoint `N` instead of the newest")
	flags.StringSliceVar(&options.Drop, "drop", nil, "let go of this stored `TABLE`, which is not configured")
	flags.StringSliceVar(&options.Reset, "reset", nil, "start this `TABLE` fresh")
	flags.Func("fill", "fill a dense table from stored tensors, in this order: `TABLE=A,B,...`", func(text string) error {
		table, names, _ := strings.Cut(text, "=")
		tensors := strings.Fields(strings.ReplaceAll(names, ",", " "))
		if len(tensors) == 0 {
			return errors.New("it names no tensors")
		}
		options.Fill[table] = append(options.Fill[table], tensors...)
		return nil
	})
	flags.BoolVar(&options.DryRun, "dry-run", false, "show the plan, and write nothing")
	return cmd
}

func (a *app) reportMigration(result migrate.Result, dryRun bool) error {
	report := struct {
		Source  wire.Record    `json:"source"`
		Steps   []migrate.Step `json:"steps"`
		Written *wire.Record   `json:"written"`
	}{Source: wire.NewRecord(result.Source), Steps: result.Steps}
	if result.Written.Number != 0 {
		report.Written = new(wire.NewRecord(result.Written))
	}
	return a.report(report, func(t *table) {
		t.linef("from %s", describe(wire.NewRecord(result.Source)))
		t.row("PART", "ACTION", "DETAIL")
		for _, step := range result.Steps {
			t.row(step.Part, step.Action, step.Detail)
		}
		switch {
		case dryRun:
			t.linef("This is a dry run: nothing was written.")
		case report.Written == nil:
			t.linef("It fits the tables already, so no checkpoint was written.")
		default:
			t.linef("wrote %s", describe(wire.NewRecord(result.Written)))
		}
	})
}
