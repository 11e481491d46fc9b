package wire

import (
	"maps"
	"time"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/trainstatus"
)

// A Record is one checkpoint in JSON, in replies and in the command's output.
type Record struct {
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
	Unhealthy    string              `json:"unhealthy,omitempty"`
	Diverged     bool                `json:"diverged,omitempty"`
	Health       health.Report       `json:"health"`
	Source       string              `json:"source,omitempty"`
	Skipped      []string            `json:"skipped,omitempty"`
}

type originRecord struct {
	Root   string `json:"root"`
	Number int64  `json:"number"`
}

// NewRecord describes a checkpoint.
func NewRecord(info checkpoint.Info) Record {
	status := info.Status
	r := Record{
		Number: info.Number, UUID: info.UUID, Time: info.Time,
		Step: status.Step, Epoch: status.Epoch, Examples: status.Examples, Position: status.Position,
		Metrics: status.Metrics, Labels: map[string]string{},
		Bytes: info.Bytes, StoredBytes: info.StoredBytes, WorldSize: info.WorldSize, Path: info.Path,
		Ancestors: append([]int64{}, info.Ancestors...), Pinned: info.Pinned,
		Abandoned: info.Abandoned, SaveSeconds: info.SaveTime.Seconds(), StallSeconds: info.Stall.Seconds(), Origin: originRecord(info.Origin),
		Unhealthy: info.Health.String(), Diverged: info.Health.Is(health.Diverged), Health: info.Health, Source: info.Source,
	}
	maps.Copy(r.Labels, status.Labels)
	for _, skipped := range info.Skipped {
		r.Skipped = append(r.Skipped, skipped.Error())
	}
	if info.Problem != nil {
		r.Problem = info.Problem.Error()
	}
	return r
}
