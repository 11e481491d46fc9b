package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
)

func (a *app) psExportCommand() *cobra.Command {
	var names []string
	var delta bool
	cmd := onJob(&cobra.Command{
		Use:   "export",
		Short: "Commit what is worth serving to the job's root for exports",
		Long: `Commit a version for serving of all tables, or of each --table, to the job's root for
exports. While trainers run, the servers may export different steps.`,
		Example: "  ckpt ps export --servers 127.0.0.1:7070\n  ckpt ps export --servers 127.0.0.1:7070 --delta --table embeddings",
	}, func(ctx context.Context, c *client.Client) error {
		kind := ps.BaseExport
		if delta {
			kind = ps.DeltaExport
		}
		number, err := c.Export(ctx, kind, names...)
		if err != nil {
			return err
		}
		return a.report(map[string]int64{"number": number}, func(t *table) { t.linef("committed export %d", number) })
	})
	cmd.Flags().StringArrayVar(&names, "table", nil, "export the table of this `NAME`, and those that are served already; may be repeated")
	cmd.Flags().BoolVar(&delta, "delta", false, "export only what has changed since the last export")
	return cmd
}
