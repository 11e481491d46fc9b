package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
)

// A shrinkRecord is one table in the JSON of 'ckpt ps shrink'.
type shrinkRecord struct {
	Table   string `json:"table"`
	Rows    int64  `json:"rows"` // beforehand
	Shrunk  bool   `json:"shrunk"`
	Deleted int64  `json:"deleted"`

	text string
}

func (a *app) psShrinkCommand() *cobra.Command {
	var names []string
	var day time.Time
	var dryRun bool
	cmd := onJob(&cobra.Command{
		Use:   "shrink",
		Short: "Decay the sparse tables' counts, and delete the rows not worth keeping",
		Long: `Decay the counts of each sparse table, and delete the rows that then score too low or have
been unseen too long. With --day it also ages the rows, and does all that only once for
the day, however often it is run. The result is in the job's next checkpoint.`,
		Example: "  ckpt ps shrink --servers 127.0.0.1:7070 --day 2026-12-31",
	}, func(ctx context.Context, c *client.Client) error {
		tables, err := scoredTables(ctx, c, names)
		if err != nil {
			return err
		}
		records := []shrinkRecord{}
		for _, table := range tables {
			var record shrinkRecord
			record, err = shrinkTable(ctx, table, day, dryRun)
			if err != nil {
				err = fmt.Errorf("table %q: %w", table.name, err)
				break
			}
			records = append(records, record)
		}
		return errors.Join(err, a.report(records, func(t *table) {
			for _, record := range records {
				t.linef("%s: %s", record.Table, record.text)
			}
		}))
	})
	flags := cmd.Flags()
	flags.StringArrayVar(&names, "table", nil, "shrink only the table of this `NAME`; may be repeated")
	flags.BoolVar(&dryRun, "dry-run", false, "only print each table's size and rule")
	flags.Func("day", "end this `DATE`, such as 2026-12-31 or 20261231, unless that has been done", func(text string) (err error) {
		layout := "20060102"
		if strings.Contains(text, "-") {
			layout = time.DateOnly
		}
		day, err = time.Parse(layout, strings.TrimSpace(text))
		if err != nil || day.Year() < 1970 {
			return errors.New("write a date from 1970 on as YYYY-MM-DD or YYYYMMDD")
		}
		return nil
	})
	return cmd
}

func shrinkTable(ctx context.Context, table scoredTable, day time.Time, dryRun bool) (r shrinkRecord, err error) {
	r = shrinkRecord{Table: table.name, Rows: table.rows}
	switch config := table.Config(); {
	case dryRun:
		r.text = fmt.Sprintf("would multiply the counts of %d rows by %v, and delete those that score below %v or were unseen for over %d days",
			r.Rows, config.DecayRate, config.DeleteThreshold, *config.DeleteAfterUnseenDays)
		return r, nil
	case day.IsZero():
		r.Shrunk = true
		r.Deleted, err = table.Shrink(ctx)
	default:
		r.Deleted, r.Shrunk, err = table.EndDay(ctx, day)
	}
	r.text = fmt.Sprintf("deleted %d of %d rows", r.Deleted, r.Rows)
	if !r.Shrunk {
		r.text = fmt.Sprintf("%s or a later day has been ended already", day.Format(time.DateOnly))
	}
	return r, err
}

// A scoredTable is a sparse table that can be shrunk.
type scoredTable struct {
	*client.Sparse
	name string
	rows int64
}

// scoredTables returns the named tables, or all if there are no names.
func scoredTables(ctx context.Context, c *client.Client, names []string) ([]scoredTable, error) {
	sizes, err := c.Stats(ctx)
	if err != nil {
		return nil, err
	}
	var tables []scoredTable
	var known []string
	for _, name := range slices.Sorted(maps.Keys(sizes)) {
		sparse, err := c.Sparse(name)
		if err != nil || sparse.Config().Mode == ps.Geo {
			continue
		}
		known = append(known, name)
		if len(names) == 0 || slices.Contains(names, name) {
			tables = append(tables, scoredTable{sparse, name, sizes[name].Rows})
		}
	}
	if len(known) == 0 {
		return nil, errors.New("the job has no sparse table outside geo mode")
	}
	for _, name := range names {
		if !slices.Contains(known, name) {
			return nil, usagef("--table %q is not among %q, the job's sparse tables outside geo mode", name, known)
		}
	}
	return tables, nil
}
