package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf8"

	"github.com/dustin/go-humanize"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/host/wire"
)

// report prints a result: value with --json, and otherwise whatever text adds to a
// table.
func (a *app) report(value any, text func(t *table)) error {
	a.bar.clear()
	if a.json {
		encoder := json.NewEncoder(a.stdout)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(value)
	}
	// A tabwriter writes cell by cell, which would mix the lines of ranks that share a log.
	buffered := bufio.NewWriter(a.stdout)
	t := &table{tabwriter.NewWriter(buffered, 0, 0, 2, ' ', 0)}
	text(t)
	if err := t.out.Flush(); err != nil {
		return err
	}
	return buffered.Flush()
}

// A table aligns the cells of neighbouring rows, and keeps them harmless.
type table struct{ out *tabwriter.Writer }

func (t *table) row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = printable(fmt.Sprint(cell))
	}
	_, _ = io.WriteString(t.out, strings.Join(texts, "\t")+"\n") // Flush reports the error
}

// linef adds a line that has no columns.
func (t *table) linef(format string, args ...any) { t.row(fmt.Sprintf(format, args...)) }

// printable escapes what a terminal would act on or could not show.
func printable(text string) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsGraphic(r) }) {
		return text
	}
	quoted := strconv.QuoteToGraphic(text)
	return quoted[1 : len(quoted)-1]
}

func size(bytes int64) string { return humanize.IBytes(uint64(bytes)) }

// duration keeps about three digits.
func duration(d time.Duration) string {
	unit := time.Microsecond
	for d >= 1000*unit {
		unit *= 10
	}
	return d.Round(unit).String()
}

func pairs[V any](values map[string]V, format string) string {
	var texts []string
	for _, key := range slices.Sorted(maps.Keys(values)) {
		texts = append(texts, fmt.Sprintf("%s="+format, key, values[key]))
	}
	return strings.Join(texts, " ")
}

func newRecords(infos []checkpoint.Info) []wire.Record {
	records := make([]wire.Record, len(infos))
	for i, info := range infos {
		records[i] = wire.NewRecord(info)
	}
	return records
}

func messages(errs []error) []string {
	texts := make([]string, len(errs))
	for i, err := range errs {
		texts[i] = err.Error()
	}
	return texts
}

// reportCheckpoint prints what a command did with one checkpoint.
func (a *app) reportCheckpoint(did string, r wire.Record) error {
	return a.report(r, func(t *table) { t.linef("%s %s", did, describe(r)) })
}

func describe(r wire.Record) string {
	if r.UUID == "" {
		return fmt.Sprintf("checkpoint %d (unreadable)", r.Number)
	}
	return fmt.Sprintf("checkpoint %d (step %d, %s)", r.Number, r.Step, size(r.Bytes))
}
