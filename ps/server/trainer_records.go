package server

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps/internal/trainers"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// trainerParts returns the parts that hold the trainers' resume points.
func trainerParts(points []resumePoint) ([]checkpoint.Part, error) {
	records := make([]trainers.Record, len(points))
	parts := []checkpoint.Part{{Name: trainers.Part, State: checkpoint.JSON(&records)}}
	for trainer, point := range points {
		status, err := decodeStatus(point.status)
		if err != nil {
			return nil, err
		}
		records[trainer] = trainers.Record{Status: status, Finished: point.finished}
		if point.state == nil {
			continue
		}
		for _, part := range point.state.Parts {
			records[trainer].Parts = append(records[trainer].Parts, part.Name)
		}
		parts = append(parts, point.state.Replay(trainers.StatePrefix(trainer))...)
	}
	return parts, nil
}

// loadedResumePoints reads the trainers' share of the checkpoint last loaded. A trainer
// with none of its own, in a job that has grown, gets trainer 0's.
func (m *member) loadedResumePoints(ctx context.Context) ([]resumePoint, error) {
	info := m.last.Load().info
	records := []trainers.Record{{Status: info.Status}}
	var stored *checkpoint.Checkpoint
	var err error
	if info.Number > 0 {
		stored, err = m.store().Inspect(ctx, info.Number)
		if err != nil {
			return nil, err
		}
		if slices.Contains(stored.Parts(), trainers.Part) {
			if _, err := m.store().Load(ctx, info.Number, checkpoint.Part{Name: trainers.Part, State: checkpoint.JSON(&records)}); err != nil {
				return nil, err
			}
		}
	}
	if len(records) == 0 {
		records = []trainers.Record{{Status: info.Status}}
	}

	points := make([]resumePoint, m.opts.Trainers)
	for trainer := range points {
		if trainer >= len(records) {
			points[trainer] = resumePoint{status: points[0].status, state: points[0].state}
			continue
		}
		record, point := records[trainer], &points[trainer]
		point.finished = record.Finished
		point.status, err = json.Marshal(record.Status)
		if err == nil && len(record.Parts) > 0 {
			point.state, err = wire.ReadState(ctx, stored, trainers.StatePrefix(trainer), record.Parts)
		}
		if err != nil {
			return nil, fmt.Errorf("trainer %d: %w", trainer, err)
		}
	}
	return points, nil
}
