package ps

import (
	"context"
	"fmt"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps/internal/tiered"
)

// A rowLoader reads one server's share of a stored sparse table, whatever number of
// servers saved it. It reads only the segments that hold that server's keys.
type rowLoader struct {
	stored *Stored
	place  Place
	// convert gives records the width that they are kept in. It may overwrite them.
	convert func(from *tableformat.Layer, records []float32) []float32
}

// More streams than cores hide the waits for storage.
func usualStreams() int { return min(max(runtime.GOMAXPROCS(0), 8), 32) }

// load fills an empty store.
func (l rowLoader) load(ctx context.Context, store *rowstore.Store) error {
	builder := store.Build(l.stored.Rows / int64(l.place.Servers))
	err := l.eachSegmentRange(ctx, usualStreams(), func(ctx context.Context, chain []*tableformat.Layer, from, to int) error {
		return l.readSegments(ctx, chain[0], from, to, nil, builder.Add)
	})
	if err != nil {
		return err
	}
	if err := builder.Finish(); err != nil {
		return fmt.Errorf("%w: %w", checkpoint.ErrCorrupt, err)
	}
	return l.eachSegmentRange(ctx, usualStreams(), func(ctx context.Context, chain []*tableformat.Layer, from, to int) error {
		for _, delta := range chain[1:] {
			if err := l.readSegments(ctx, delta, from, to, store.Delete, store.Load); err != nil {
				return err
			}
		}
		return nil
	})
}

// loadTiered is load for a store with a disk. It merges the deltas on the way.
func (l rowLoader) loadTiered(ctx context.Context, store *tiered.Store) error {
	// A stream's buffers take about a tenth of this, on top of the budget.
	const budgetPerStream = 256 << 20
	streams := min(max(int(store.Budget()/budgetPerStream), 2), usualStreams())
	return l.eachSegmentRange(ctx, streams, func(ctx context.Context, chain []*tableformat.Layer, from, to int) error {
		return store.Load(l.place.Server, func(add func([]float32) error) error {
			return tableformat.StreamSegments(ctx, chain, from, to, func(records []float32) error { return add(l.convert(chain[0], records)) })
		})
	})
}

// eachSegmentRange calls fn, in parallel, for ranges of stored segments that together
// cover this server's keys.
func (l rowLoader) eachSegmentRange(ctx context.Context, streams int, fn func(ctx context.Context, chain []*tableformat.Layer, from, to int) error) error {
	// Number the segments of all stored servers in turn. Each covers an equal
	// range of hashes, as each loading server does.
	segments, servers := l.stored.Servers*rowstore.Shards, l.place.Servers
	first := segments * l.place.Server / servers
	end := (segments*(l.place.Server+1) + servers - 1) / servers

	// Each stream reads a chunk at either end twice, so none is short.
	const minStreamBytes = 16 << 20
	bytes := l.stored.Rows / int64(servers) * l.stored.chains[0][0].RecordBytes()
	workers := min(streams, int(bytes/minStreamBytes)+1)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(workers)
	for each := (end - first + workers - 1) / workers; first < end; {
		chain, from := l.stored.chains[first/rowstore.Shards], first%rowstore.Shards
		to := min(from+each, from+end-first, rowstore.Shards)
		first += to - from
		group.Go(func() error { return fn(ctx, chain, from, to) })
	}
	return group.Wait()
}

func (l rowLoader) readSegments(ctx context.Context, source *tableformat.Layer, from, to int, remove func([]uint64), add func(records []float32, server int)) error {
	r := source.NewSegmentReader(from, to)
	defer r.Close()
	for range to - from {
		err := r.ReadSegment(ctx, remove, func(records []float32) error {
			add(l.convert(source, records), l.place.Server)
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
