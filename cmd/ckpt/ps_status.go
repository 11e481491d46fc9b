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

	"github.com/ckpt/ckpt/ps/client"
)

var errStuck = errors.New("the job is stuck")

// A jobRecord is the JSON of 'ckpt ps status'.
type jobRecord struct {
	State          string               `json:"state"`
	Problems       []string             `json:"problems"`
	Checkpoint     *jobCheckpointRecord `json:"checkpoint"`
	UnsavedChanges int64                `json:"unsaved_changes"`
	WaitingFor     []int                `json:"waiting_for"`
	WaitSeconds    float64              `json:"wait_seconds"`
	LagSeconds     float64              `json:"lag_seconds"`
	Tables         []jobTableRecord     `json:"tables"`
	Trainers       []jobTrainerRecord   `json:"trainers"`
}

type jobCheckpointRecord struct {
	Number int64     `json:"number"`
	Step   int64     `json:"step"`
	Time   time.Time `json:"time"`
}

type jobTableRecord struct {
	Name    string `json:"name"`
	Rows    int64  `json:"rows"`
	Bytes   int64  `json:"bytes"`
	Refused int64  `json:"refused"`
}

type jobTrainerRecord struct {
	Rank          int     `json:"rank"`
	State         string  `json:"state"`
	Step          int64   `json:"step"`
	SilentSeconds float64 `json:"silent_seconds"`
}

func (a *app) psStatusCommand() *cobra.Command {
	return onJob(&cobra.Command{
		Use:   "status",
		Short: "Show a job's tables, last checkpoint and trainers",
		Long: `Show what a job is doing, without disturbing it. The exit code is 6 if it is stuck, or
if a server other than the first does not answer.`,
		Example: "  ckpt ps status --servers 127.0.0.1:7070,127.0.0.1:7071",
	}, func(ctx context.Context, c *client.Client) error {
		status, err := c.Status(ctx)
		if err != nil {
			return err
		}
		var failure error
		for _, problem := range status.Problems {
			failure = errors.Join(failure, fmt.Errorf("%w: %s", errStuck, problem))
		}
		record := newJobRecord(status)
		return errors.Join(failure, a.report(record, record.print))
	})
}

func newJobRecord(status client.JobStatus) jobRecord {
	r := jobRecord{
		State: status.State, Problems: append([]string{}, status.Problems...), UnsavedChanges: status.UnsavedChanges,
		WaitingFor: append([]int{}, status.WaitingFor...), WaitSeconds: status.Waited.Seconds(), LagSeconds: status.Lag.Seconds(),
	}
	if last := status.Checkpoint; last.Number > 0 {
		r.Checkpoint = &jobCheckpointRecord{last.Number, last.Status.Step, status.CheckpointTime.UTC()}
	}
	for _, name := range slices.Sorted(maps.Keys(status.Tables)) {
		r.Tables = append(r.Tables, jobTableRecord{name, status.Tables[name].Rows, status.Tables[name].Bytes, status.Tables[name].Refused})
	}
	for rank, trainer := range status.Trainers {
		r.Trainers = append(r.Trainers, jobTrainerRecord{rank, trainer.State, trainer.Status.Step, trainer.Silent.Seconds()})
	}
	return r
}

func (r jobRecord) print(t *table) {
	t.row("state", r.State)
	if len(r.WaitingFor) > 0 {
		t.row("waiting for", fmt.Sprintf("trainers %v, for %.1fs", r.WaitingFor, r.WaitSeconds))
	}
	if c := r.Checkpoint; c == nil {
		t.row("checkpoint", "none")
	} else {
		t.row("checkpoint", fmt.Sprintf("%d (step %d), %s", c.Number, c.Step, humanize.Time(c.Time)))
	}
	isReplica := r.State == "following"
	if isReplica {
		t.row("lag", fmt.Sprintf("%.1fs", r.LagSeconds))
	} else {
		t.row("unsaved changes", r.UnsavedChanges)
	}

	t.linef("")
	t.row("TABLE", "ROWS", "MEMORY")
	for _, table := range r.Tables {
		t.row(table.Name, table.Rows, size(table.Bytes))
	}
	for _, table := range r.Tables {
		if table.Refused > 0 {
			t.linef("%s has been full, and has refused %d calls", table.Name, table.Refused)
		}
	}
	if isReplica {
		return
	}
	t.linef("")
	t.row("TRAINER", "STATE", "STEP", "SILENT")
	for _, trainer := range r.Trainers {
		silent := "-"
		if trainer.State == "running" {
			silent = fmt.Sprintf("%.1fs", trainer.SilentSeconds)
		}
		t.row(trainer.Rank, trainer.State, trainer.Step, silent)
	}
}
