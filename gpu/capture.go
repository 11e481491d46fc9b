package gpu

import (
	"context"
	"encoding/json"
	"fmt"
	"io"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/gpu/internal/engine"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/finite"
	"github.com/ckpt/ckpt/internal/mem"
)

const (
	snapshotKind    = "gpu-cache"
	snapshotVersion = 1
	// groupVersion marks a share of a group's pass, which is no pass of its own.
	groupVersion = 2
)

// The files of an open pass, all little-endian. A delta has the last two, and
// shares the first two with the full snapshot at the start of its chain.
const (
	keysFile    = "keys"    // uint64
	fetchedFile = "fetched" // a row of float32 for each key
	changedFile = "changed" // uint64 indexes into keys
	trainedFile = "trained" // a row for each of those
)

type snapshotMeta struct {
	Version int    `json:"version"`
	Worker  int    `json:"worker"`
	Workers int    `json:"workers"`
	Dim     int    `json:"dim"`
	InPass  bool   `json:"in_pass"`
	Ending  bool   `json:"ending,omitempty"`
	Pushes  uint64 `json:"pushes,omitempty"`
}

// Capture implements [checkpoint.Snapshotter]. It saves the open pass, with the
// rows trained so far, and does not touch the table, so a checkpoint never
// changes the course of training. Save the table in the same checkpoint, with
// no EndPass between the two captures. Queued passes are not saved.
//
// With deltas on, later checkpoints of the same pass hold only the trained rows.
func (c *Cache) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isClosed() {
		return nil, errClosed
	}
	if c.group != nil && c.group.Err() != nil {
		return nil, fmt.Errorf("the caches of the group may no longer hold the same step: %w", c.group.Err())
	}
	snapshot := &checkpoint.Snapshot{Kind: snapshotKind}
	meta := snapshotMeta{Version: snapshotVersion, Dim: c.config.Rule.Dim}
	meta.Worker, meta.Workers = c.workerPlace(req.Rank, req.WorldSize)
	var err error
	if p := c.pass; p != nil {
		meta.InPass, meta.Ending = true, p.ending
		if c.group != nil {
			meta.Version, meta.Pushes = groupVersion, c.group.Pushes
		}
		snapshot.Delta = req.Delta && p.savedBy != "" && p.savedBy == req.Writer && !p.ending
		snapshot.Files, err = p.snapshotFiles(ctx, snapshot.Delta, finite.RecordLayout{Weights: c.config.Rule.WeightState(), Total: c.config.Rule.RowWidth()})
		if err != nil {
			return nil, err
		}
		p.savedBy = req.Writer
	}
	snapshot.Meta, err = json.Marshal(meta)
	return snapshot, err
}

// workerPlace returns this cache's number among those that save or load together.
func (c *Cache) workerPlace(rank, worldSize int) (worker, workers int) {
	if c.workers > 0 {
		return c.worker, c.workers
	}
	return rank, max(worldSize, 1)
}

// snapshotFiles copies the changed rows out of the back end.
func (p *pass) snapshotFiles(ctx context.Context, delta bool, layout finite.RecordLayout) ([]checkpoint.File, error) {
	keys, fetched := make([][]uint64, len(p.shards)), make([][]float32, len(p.shards))
	changed, trained := make([][]uint64, len(p.shards)), make([][]float32, len(p.shards))
	for i, s := range p.shards {
		keys[i], fetched[i] = s.keys, s.fetched
	}
	err := p.eachShard(func(s *shard) error {
		offset := engine.Total(engine.Counts(keys[:s.number]))
		return p.eachChange(ctx, s, func(_ int, indexes []int, rows []float32) error {
			for _, i := range indexes {
				changed[s.number] = append(changed[s.number], uint64(offset+i))
			}
			trained[s.number] = append(trained[s.number], rows...)
			return nil
		})
	})
	if err != nil {
		return nil, err
	}
	rows := arrayFile(trainedFile, trained)
	rows.Scan = func() health.Scanner { return finite.Records("rows", layout) }
	files := []checkpoint.File{arrayFile(changedFile, changed), rows}
	if !delta {
		files = append(files, arrayFile(keysFile, keys), arrayFile(fetchedFile, fetched))
	}
	return files, nil
}

// arrayFile is a file that holds the arrays one after another.
func arrayFile[T any](name string, arrays [][]T) checkpoint.File {
	file := checkpoint.File{Name: name, Write: func(_ context.Context, w io.Writer) error {
		for _, array := range arrays {
			if _, err := w.Write(mem.Bytes(array)); err != nil {
				return err
			}
		}
		return nil
	}}
	for _, array := range arrays {
		file.SizeHint += int64(len(mem.Bytes(array)))
	}
	return file
}
