package migrate

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/initializer"
)

// rewriteSparse returns a part that saves a stored sparse table with other settings, as one
// server's. It streams the rows, and so needs little memory.
//
// Every row keeps its counts and weight. An embedding keeps the values that still fit, and
// one that grows starts its new values as a new row would. Optimizer state is reset only
// where the kind of rule has changed.
func rewriteSparse(src *checkpoint.Source, s *ps.Stored, config ps.SparseConfig) (checkpoint.Snapshotter, error) {
	if s.LacksBase {
		return nil, incompatible.Errorf("it is a delta export that names no base")
	}
	chains, err := tableformat.OpenChains(src)
	if err := errors.Join(err, config.Validate()); err != nil {
		return nil, err
	}
	rows := storedRows{s, chains}
	return tableformat.Converted(func(ctx context.Context) (_ *checkpoint.Snapshot, err error) {
		meta := tableformat.SparseMeta{RowWidth: config.Layout().RowWidth, Rows: s.Rows, Dates: tableformat.LatestDates(chains)}
		meta.Servers = 1
		meta.Records, err = rows.countMergedSegments(ctx)
		if err != nil {
			return nil, err
		}
		return meta.Snapshot(config.WithDefaults(), func(ctx context.Context, w io.Writer, from, to int) error {
			convert := newRowConverter(*s.Sparse, config)
			return rows.streamMergedSegments(ctx, from, to, func(records []float32) error {
				_, err := w.Write(mem.Bytes(convert.records(records)))
				return err
			})
		})
	}), nil
}

type storedRows struct {
	*ps.Stored
	chains [][]*tableformat.Layer
}

// streamMergedSegments streams the segments that the table would have on one server. Each
// of those is as many consecutive stored segments as there were servers.
func (s storedRows) streamMergedSegments(ctx context.Context, from, to int, fn func(records []float32) error) error {
	for first, end := from*s.Servers, to*s.Servers; first < end; {
		segment := first % rowstore.Shards
		count := min(end-first, rowstore.Shards-segment)
		if err := tableformat.StreamSegments(ctx, s.chains[first/rowstore.Shards], segment, segment+count, fn); err != nil {
			return err
		}
		first += count
	}
	return nil
}

func (s storedRows) countMergedSegments(ctx context.Context) ([]int64, error) {
	counts := make([]int64, rowstore.Shards)
	for i := 0; s.Deltas == 0 && i < s.Servers*rowstore.Shards; i++ {
		counts[i/s.Servers] += s.chains[i/rowstore.Shards][0].Records[i%rowstore.Shards]
	}
	for i := 0; s.Deltas > 0 && i < rowstore.Shards; i++ {
		err := s.streamMergedSegments(ctx, i, i+1, func(records []float32) error {
			counts[i] += int64(len(records) / s.chains[0][0].Stride())
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	if tableformat.Sum(counts) != s.Rows {
		return nil, fmt.Errorf("%w: a table has %d rows instead of %d", checkpoint.ErrCorrupt, tableformat.Sum(counts), s.Rows)
	}
	return counts, nil
}

// rewriteDense is rewriteSparse for a dense table. Weights keep their positions, and those beyond the
// stored size start as a new table's. Optimizer state is reset if the optimizer has changed.
func rewriteDense(src *checkpoint.Source, s *ps.Stored, config ps.DenseConfig) (checkpoint.Snapshotter, error) {
	pieces, err := tableformat.OpenPieces(src)
	if err != nil {
		return nil, err
	}
	config = config.WithDefaults()
	initialWeight, err := initializer.Parse(string(config.Initializer))
	if err := errors.Join(err, config.Validate()); err != nil {
		return nil, err
	}
	scalars, keptArrays := pieces[0].Scalars, config.Arrays()
	if config.Optimizer != s.Dense.Optimizer {
		scalars, keptArrays = tableformat.FreshScalars(), keptArrays[:1]
		scalars.RateScale = pieces[0].RateScale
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
	return tableformat.Converted(func(context.Context) (*checkpoint.Snapshot, error) {
		return tableformat.DenseSnapshot(tableformat.Place{Servers: 1}, config, scalars, config.Size*len(config.Arrays()), write)
	}), nil
}
