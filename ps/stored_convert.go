package ps

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// A converted is a stored table on its way to another checkpoint.
type converted func(context.Context) (*checkpoint.Snapshot, error)

func (c converted) Capture(ctx context.Context, _ checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	return c(ctx)
}

func (converted) Restore(context.Context, *checkpoint.Source) (*checkpoint.Staged, error) {
	return nil, incompatible.Errorf("load a converted table into a DenseTable or a SparseTable")
}

// AsSparse returns a part that saves a stored sparse table with other settings, as one
// server's. It streams the rows, and so needs little memory.
//
// Every row keeps its counts and weight. An embedding keeps the values that still fit, and
// one that grows starts its new values as a new row would. Optimizer state is reset only
// where the kind of rule has changed.
func (s *Stored) AsSparse(config SparseConfig) (checkpoint.Snapshotter, error) {
	switch err := config.Validate(); {
	case err != nil:
		return nil, err
	case s.Sparse == nil:
		return nil, incompatible.Errorf("a dense table cannot become a sparse one")
	case s.LacksBase:
		return nil, incompatible.Errorf("it is a delta export that names no base")
	}
	return converted(func(ctx context.Context) (*checkpoint.Snapshot, error) {
		dates := s.latestDates()
		meta := sparseMeta{header: header{Place: Place{Servers: 1}}, Config: config.WithDefaults(), Rows: s.Rows, Day: dates.day, EndedDay: dates.endedDay}
		var err error
		meta.Records, err = s.countMergedSegments(ctx)
		if err != nil {
			return nil, err
		}
		return meta.snapshot(func(ctx context.Context, w io.Writer, from, to int) error {
			convert := newRowConverter(*s.Sparse, config)
			return s.streamMergedSegments(ctx, from, to, func(records []float32) error {
				_, err := w.Write(mem.Bytes(convert.records(records)))
				return err
			})
		})
	}), nil
}

// streamMergedSegments streams the segments that the table would have on one server. Each
// of those is as many consecutive stored segments as there were servers.
func (s *Stored) streamMergedSegments(ctx context.Context, from, to int, fn func(records []float32) error) error {
	for first, end := from*s.Servers, to*s.Servers; first < end; {
		segment := first % rowstore.Shards
		count := min(end-first, rowstore.Shards-segment)
		if err := streamSegments(ctx, s.chains[first/rowstore.Shards], segment, segment+count, fn); err != nil {
			return err
		}
		first += count
	}
	return nil
}

func (s *Stored) countMergedSegments(ctx context.Context) ([]int64, error) {
	counts := make([]int64, rowstore.Shards)
	for i := 0; s.Deltas == 0 && i < s.Servers*rowstore.Shards; i++ {
		counts[i/s.Servers] += s.chains[i/rowstore.Shards][0].Records[i%rowstore.Shards]
	}
	for i := 0; s.Deltas > 0 && i < rowstore.Shards; i++ {
		err := s.streamMergedSegments(ctx, i, i+1, func(records []float32) error {
			counts[i] += int64(len(records) / s.chains[0][0].stride())
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	if sum(counts) != s.Rows {
		return nil, fmt.Errorf("%w: a table has %d rows instead of %d", checkpoint.ErrCorrupt, sum(counts), s.Rows)
	}
	return counts, nil
}

// AsDense is AsSparse for a dense table. Weights keep their positions, and those beyond the
// stored size start as a new table's. Optimizer state is reset if the optimizer has changed.
func (s *Stored) AsDense(config DenseConfig) (checkpoint.Snapshotter, error) {
	if s.Dense == nil {
		return nil, incompatible.Errorf("a sparse table cannot become a dense one")
	}
	config = config.withDefaults()
	initialWeight, err := config.Initializer.parse()
	if err := errors.Join(err, config.Validate()); err != nil {
		return nil, err
	}
	scalars, keptArrays := s.pieces[0].denseScalars, config.Arrays()
	if config.Optimizer != s.Dense.Optimizer {
		scalars, keptArrays = freshScalars, keptArrays[:1]
		scalars.RateScale = s.pieces[0].RateScale
	}
	fill := func(ctx context.Context, array string, start int, values []float32) error {
		for i := range values {
			values[i] = 0
			if array == "w" && start+i >= s.Dense.Size {
				values[i] = initialWeight(start + i)
			}
		}
		if start >= s.Dense.Size || !slices.Contains(keptArrays, array) {
			return nil
		}
		return s.ReadArray(ctx, array, start, values[:min(len(values), s.Dense.Size-start)])
	}
	return converted(func(context.Context) (*checkpoint.Snapshot, error) { return streamedDense(config, scalars, fill) }), nil
}

// streamedDense is the snapshot of a whole dense table whose arrays come from fill.
func streamedDense(config DenseConfig, scalars denseScalars, fill func(ctx context.Context, array string, start int, values []float32) error) (*checkpoint.Snapshot, error) {
	meta, err := json.Marshal(denseMeta{header{formatVersion, Place{Servers: 1}}, config, scalars})
	write := func(ctx context.Context, w io.Writer) error {
		buffer := make([]float32, min(config.Size, 4<<20))
		for _, array := range config.Arrays() {
			for start := 0; start < config.Size; start += len(buffer) {
				values := buffer[:min(len(buffer), config.Size-start)]
				if err := fill(ctx, array, start, values); err != nil {
					return err
				}
				if _, err := w.Write(mem.Bytes(values)); err != nil {
					return err
				}
			}
		}
		return nil
	}
	size := int64(config.Size) * int64(len(config.Arrays())) * floatBytes
	return &checkpoint.Snapshot{Kind: DenseKind, Meta: meta, Files: []checkpoint.File{{Name: stateFile, SizeHint: size, Write: write}}}, err
}
