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
	"github.com/ckpt/ckpt/trainstatus"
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

// A record is one checkpoint in JSON output.
type record struct {
	Number       int64               `json:"number"`
	UUID         string              `json:"uuid"`
	Time         time.Time           `json:"time"`
	Step         int64               `json:"step"`
	Epoch        int64               `json:"epoch"`
	Examples     int64               `json:"examples"`
	Position     int64               `json:"position"`
	Metrics      trainstatus.Metrics `json:"metrics"`
	Labels       map[string]string   `json:"labels"`
	Bytes        int64               `json:"bytes"`
	StoredBytes  int64               `json:"stored_bytes"`
	WorldSize    int                 `json:"world_size"`
	Path         string              `json:"path"`
	Ancestors    []int64             `json:"ancestors"`
	Pinned       bool                `json:"pinned"`
	Abandoned    bool                `json:"abandoned"`
	SaveSeconds  float64             `json:"save_seconds,omitempty"`
	StallSeconds float64             `json:"stall_seconds,omitempty"`
	Origin       originRecord        `json:"origin,omitzero"`
	Problem      string              `json:"problem,omitempty"`
	Skipped      []string            `json:"skipped,omitempty"`
}

type originRecord struct {
	Root   string `json:"root"`
	Number int64  `json:"number"`
}

func newRecord(info checkpoint.Info) record {
	status := info.Status
	r := record{
		Number: info.Number, UUID: info.UUID, Time: info.Time,
		Step: status.Step, Epoch: status.Epoch, Examples: status.Examples, Position: status.Position,
		Metrics: status.Metrics, Labels: map[string]string{},
		Bytes: info.Bytes, StoredBytes: info.StoredBytes, WorldSize: info.WorldSize, Path: info.Path,
		Ancestors: append([]int64{}, info.Ancestors...), Pinned: info.Pinned, Skipped: messages(info.Skipped),
		Abandoned: info.Abandoned, SaveSeconds: info.SaveTime.Seconds(), StallSeconds: info.Stall.Seconds(), Origin: originRecord(info.Origin),
	}
	maps.Copy(r.Labels, status.Labels)
	if info.Problem != nil {
		r.Problem = info.Problem.Error()
	}
	return r
}

func newRecords(infos []checkpoint.Info) []record {
	records := make([]record, len(infos))
	for i, info := range infos {
		records[i] = newRecord(info)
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
func (a *app) reportCheckpoint(did string, info checkpoint.Info) error {
	return a.report(newRecord(info), func(t *table) { t.linef("%s %s", did, describe(info)) })
}

func describe(info checkpoint.Info) string {
	if info.UUID == "" {
		return fmt.Sprintf("checkpoint %d (unreadable)", info.Number)
	}
	return fmt.Sprintf("checkpoint %d (step %d, %s)", info.Number, info.Status.Step, size(info.Bytes))
}
