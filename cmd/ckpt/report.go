package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/ckpt/ckpt/internal/journal"
)

var errNoStart = errors.New("no start of a training loop is on record")

// A reportRecord is the JSON of 'ckpt report'.
type reportRecord struct {
	Starts              int64        `json:"starts"`
	Failures            int          `json:"failures"`
	UnhealthySaves      int          `json:"unhealthy_saves"`
	LastUnhealthy       string       `json:"last_unhealthy,omitempty"`
	StepsKept           int64        `json:"steps_kept"`
	StepsRedone         int64        `json:"steps_redone"`
	ElapsedSeconds      float64      `json:"elapsed_seconds"`
	RedoneSeconds       float64      `json:"redone_seconds"`
	DowntimeSeconds     float64      `json:"downtime_seconds"`
	StallSeconds        float64      `json:"stall_seconds"`
	LongestStallSeconds float64      `json:"longest_stall_seconds"`
	Goodput             float64      `json:"goodput"`
	SuggestedSeconds    float64      `json:"suggested_interval_seconds,omitempty"`
	SuggestedSteps      int64        `json:"suggested_interval_steps,omitempty"`
	History             []lifeRecord `json:"history"`
}

type lifeRecord struct {
	Number       int64          `json:"number"`
	Time         time.Time      `json:"time"`
	Seconds      float64        `json:"seconds"`
	FromStep     int64          `json:"from_step"`
	ToStep       int64          `json:"to_step"`
	StepsLost    int64          `json:"steps_lost"`
	Saves        int            `json:"saves"`
	StallSeconds float64        `json:"stall_seconds"`
	Ending       journal.Ending `json:"ending"`
}

func (a *app) reportCommand() *cobra.Command {
	var svg string
	cmd := &cobra.Command{
		Use:   "report ROOT",
		Short: "Show where a run's time went",
		Long: `List the starts of the job that saves to ROOT, and add up the steps that it has redone,
the time that it was down, and how long saves held it up. Goodput is the share of the
time that went into steps which were kept.

After a failure it suggests an interval between saves: the square root of (2 x the
stall of a save x the time between failures), and at least the time that a save takes.

Rank 0 renews its start's record at saves, at most once a second, and at the end. A
prune leaves the records, and 'ckpt cp' does not copy them.

A Python trainer's last step is known even after SIGKILL. In case the machine is lost,
its record is also renewed after a fiftieth of the time that it has run, and at least
every two minutes. Steps are known only from saves in a Python loop of your own, under
'ckpt done', and when a Go trainer is killed. The steps that a kill drops then count
as downtime, so the goodput is still right.`,
		Example: "  ckpt report runs/exp1\n  ckpt report s3://bucket/exp1 --svg timeline.svg",
		Args:    operands,
		RunE: func(cmd *cobra.Command, args []string) error {
			store, err := a.open(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			starts, err := journal.Read(cmd.Context(), store.FS)
			if err != nil {
				return err
			}
			if len(starts) == 0 {
				return fmt.Errorf("%w in %s; 'ckpt status' lists the roots below a path", errNoStart, store.FS)
			}
			report := journal.Summarize(starts)
			if svg != "" {
				var picture bytes.Buffer
				if err := report.DrawTimeline(&picture, printable(args[0])); err != nil {
					return err
				}
				if err := os.WriteFile(svg, picture.Bytes(), 0o666); err != nil {
					return err
				}
			}
			return a.report(newReportRecord(report), func(t *table) { reportTable(t, report) })
		},
	}
	cmd.Flags().StringVar(&svg, "svg", "", "also draw the timeline in this `FILE`")
	return cmd
}

func newReportRecord(r journal.Report) reportRecord {
	record := reportRecord{
		Starts: r.Starts, Failures: r.Failures, StepsKept: r.StepsKept, StepsRedone: r.StepsRedone,
		ElapsedSeconds: r.Elapsed.Seconds(), RedoneSeconds: r.Redone.Seconds(), DowntimeSeconds: r.Downtime.Seconds(),
		StallSeconds: r.Stall.Seconds(), LongestStallSeconds: r.LongestStall.Seconds(), Goodput: r.Goodput(),
		SuggestedSeconds: r.Interval.Seconds(), SuggestedSteps: r.IntervalSteps, UnhealthySaves: r.Unhealthy, LastUnhealthy: r.LastUnhealthy,
	}
	for _, life := range r.Lives {
		record.History = append(record.History, lifeRecord{
			Number: life.Number, Time: life.First.Time, Seconds: life.Ran().Seconds(), FromStep: life.First.Step, ToStep: life.Last.Step,
			StepsLost: life.Lost, Saves: life.Saves, StallSeconds: life.Stalled().Seconds(), Ending: life.Ending,
		})
	}
	return record
}

func reportTable(t *table, r journal.Report) {
	t.row("START", "BEGAN", "RAN", "FROM", "TO", "LOST", "SAVES", "STALL", "ENDED")
	for _, life := range r.Lives {
		t.row(life.Number, life.First.Time.Local().Format(time.DateTime), duration(life.Ran()), life.First.Step, life.Last.Step,
			life.Lost, life.Saves, duration(life.Stalled()), cmp.Or(life.Ending, "running, or killed"))
	}
	t.linef("")
	t.row("starts", r.Starts)
	t.row("steps redone", fmt.Sprintf("%d, which took %s", r.StepsRedone, duration(r.Redone)))
	t.row("downtime", duration(r.Downtime))
	t.row("stall", fmt.Sprintf("%s, at most %s at once", duration(r.Stall), duration(r.LongestStall)))
	t.row("goodput", fmt.Sprintf("%s of %s", percent(r.Goodput()), duration(r.Elapsed)))
	if r.Unhealthy > 0 {
		t.row("unhealthy saves", fmt.Sprintf("%d, the last: %s", r.Unhealthy, r.LastUnhealthy))
	}
	if r.Interval > 0 {
		t.row("save every", fmt.Sprintf("%s, or %d steps, at this cost and rate of failures", duration(r.Interval), r.IntervalSteps))
	}
}

func percent(share float64) string { return fmt.Sprintf("%.1f%%", 100*share) }
