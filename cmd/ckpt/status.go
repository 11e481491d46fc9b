package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/dustin/go-humanize"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/age"
	"github.com/ckpt/ckpt/trainstatus"
)

var errStale = errors.New("no recent checkpoint")

// A runRecord is one root in the JSON of 'ckpt status'. What describes the newest
// checkpoint is null if there is none.
type runRecord struct {
	Root         string              `json:"root"`
	Number       *int64              `json:"number"`
	Step         *int64              `json:"step"`
	Time         *time.Time          `json:"time"`
	Metrics      trainstatus.Metrics `json:"metrics"`
	SaveSeconds  float64             `json:"save_seconds"`
	StallSeconds float64             `json:"stall_seconds"`
	Restarts     int64               `json:"restarts"`
	Goodput      *float64            `json:"goodput"`
	Checkpoints  int                 `json:"checkpoints"`
	StoredBytes  int64               `json:"stored_bytes"`
	Stale        bool                `json:"stale"`
	Problem      string              `json:"problem"`
}

func (a *app) statusCommand() *cobra.Command {
	var maxAge time.Duration
	var metric string
	cmd := &cobra.Command{
		Use:   "status PATH",
		Short: "Show every run at or below a path",
		Long: `Find the roots at or below a path or URL, and show how each run is doing. SAVE is how
long its recent saves took, and STALL the longest that one held up training.

With --max-age it is an alert: the exit code is 6 if any run has no sound checkpoint
that recent, or cannot be read.

SAVE is the median of the last five checkpoints. STALL covers the kept checkpoints and
all saves since the last start. RESTARTS and GOODPUT are as in 'ckpt report'. PROBLEM
names a folder that cannot be read, checkpoints that are known to be damaged, and
missing files of the newest. The search does not look inside one root for others.`,
		Example: "  ckpt status runs/ --metric loss\n  ckpt status s3://bucket/team --max-age 2h --json",
		Args:    operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			store, err := a.open(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			runs, err := store.Status(cmd.Context())
			if err != nil {
				return err
			}
			records := make([]runRecord, len(runs))
			var failure error
			for i, run := range runs {
				records[i] = newRunRecord(run, maxAge)
				if records[i].Stale {
					failure = errors.Join(failure, fmt.Errorf("%w in %s", errStale, run.Root))
				}
			}
			if len(runs) == 0 {
				failure = fmt.Errorf("%w in or below %s", checkpoint.ErrNoCheckpoint, store.FS)
			}
			return errors.Join(failure, a.report(records, func(t *table) { statusTable(t, runs, records, metric, isTerminal(a.stdout)) }))
		},
	}
	cmd.Flags().Func("max-age", "fail if a run's newest checkpoint is older than `DURATION`, such as 90m or 2d", func(text string) (err error) {
		maxAge, err = age.Parse(text)
		return err
	})
	cmd.Flags().StringVar(&metric, "metric", "", "show this `METRIC`, on a terminal with a sparkline")
	return cmd
}

func newRunRecord(run checkpoint.Run, maxAge time.Duration) runRecord {
	newest := run.Newest
	r := runRecord{Root: run.Root, Checkpoints: len(run.Checkpoints), Metrics: newest.Status.Metrics}
	if newest.Number != 0 {
		r.Number, r.Step, r.Time = &newest.Number, &newest.Status.Step, &newest.Time
	}
	r.SaveSeconds, r.StallSeconds = run.SaveTime.Seconds(), run.Stall.Seconds()
	if run.Starts > 0 {
		r.Restarts, r.Goodput = run.Starts-1, &run.Goodput
	}
	_, r.StoredBytes = totalBytes(run.Checkpoints)
	r.Stale = maxAge > 0 && time.Since(newest.Time) > maxAge
	if run.Problem != nil {
		r.Problem = strings.ReplaceAll(run.Problem.Error(), "\n", "; ")
	}
	return r
}

func statusTable(t *table, runs []checkpoint.Run, records []runRecord, metric string, withSparkline bool) {
	hasStarts := slices.ContainsFunc(runs, func(run checkpoint.Run) bool { return run.Starts > 0 })
	row := func(cells []any, metricCell, problem string) {
		if !hasStarts {
			cells = slices.Delete(cells, 5, 7)
		}
		if metric != "" {
			cells = append(cells, metricCell)
		}
		t.row(append(cells, problem)...)
	}
	for i, run := range runs {
		if i == 0 {
			row([]any{"ROOT", "STEP", "AGE", "SAVE", "STALL", "RESTARTS", "GOODPUT", "CHECKPOINTS", "STORED"}, metric, "PROBLEM")
		}
		r := records[i]
		cells := []any{run.Root, "-", "-", "-", "-", "-", "-", r.Checkpoints, size(r.StoredBytes)}
		if r.Step != nil {
			cells[1], cells[2] = *r.Step, humanize.Time(*r.Time)
		}
		if run.SaveTime > 0 {
			cells[3], cells[4] = duration(run.SaveTime), duration(run.Stall)
		}
		if r.Goodput != nil {
			cells[5], cells[6] = r.Restarts, percent(*r.Goodput)
		}
		if r.Stale {
			r.Problem = strings.TrimSpace("STALE " + r.Problem)
		}
		row(cells, metricCell(run.Checkpoints, metric, withSparkline), r.Problem)
	}
}

// metricCell shows the last value of a metric.
func metricCell(infos []checkpoint.Info, metric string, withSparkline bool) string {
	var values []float64
	for _, info := range infos {
		if value, isMeasured := info.Status.Metrics[metric]; isMeasured && !info.Abandoned && !info.Health.Is(health.Diverged) {
			values = append(values, value)
		}
	}
	if len(values) == 0 {
		return "-"
	}
	text := fmt.Sprintf("%.6g", values[len(values)-1])
	if withSparkline {
		text = sparkline(values[max(0, len(values)-sparklineWidth):]) + " " + text
	}
	return text
}

const sparklineWidth = 20

// sparkline draws a bar for each value, and ! for one that is not finite.
func sparkline(values []float64) string {
	bars := []rune("▁▂▃▄▅▆▇█")
	isFinite := func(value float64) bool { return !math.IsNaN(value) && !math.IsInf(value, 0) }
	low, high := math.Inf(1), math.Inf(-1)
	for _, value := range values {
		if isFinite(value) {
			low, high = min(low, value/2), max(high, value/2) // halves, whose difference cannot overflow
		}
	}
	line := make([]rune, len(values))
	for i, value := range values {
		switch {
		case !isFinite(value):
			line[i] = '!'
		case low == high:
			line[i] = bars[0]
		default:
			line[i] = bars[int(math.Round((value/2-low)/(high-low)*float64(len(bars)-1)))]
		}
	}
	return string(line)
}
