package ps

import (
	"context"
	"fmt"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// Restore implements checkpoint.Snapshotter. It reads only the segments that
// hold this server's keys, whatever number of servers saved them, into a second
// copy of the table. The dimension and the kinds of rule must be as saved; other
// settings may differ.
func (t *SparseTable) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	stored, err := OpenStored(src)
	if err != nil {
		return nil, err
	}
	if have, want := stored.describeShape(), t.config.describeShape(); have != want {
		return nil, incompatible.Errorf("stored as a %s, not a %s", have, want)
	}
	store := t.newStore()
	if err := t.loadRows(ctx, store, stored); err != nil {
		store.Release()
		return nil, err
	}
	staged := &checkpoint.Staged{Discard: store.Release}
	if stored.Export == DeltaExport {
		staged.Apply = func() { t.overlayRows(store) }
	} else {
		marked, dates := t.markedKeys(store), stored.latestDates()
		staged.Apply = func() { t.replaceRows(store, marked, dates) }
	}
	return staged, nil
}

func (t *SparseTable) loadRows(ctx context.Context, store *rowstore.Store, stored *Stored) error {
	builder := store.Build(stored.Rows / int64(t.place.Servers))
	err := t.eachSegmentRange(ctx, stored, func(ctx context.Context, chain []*layer, from, to int) error {
		return t.readSegments(ctx, chain[0].newSegmentReader(from, to), nil, builder.Add)
	})
	if err != nil {
		return err
	}
	if err := builder.Finish(); err != nil {
		return fmt.Errorf("%w: %w", checkpoint.ErrCorrupt, err)
	}
	return t.eachSegmentRange(ctx, stored, func(ctx context.Context, chain []*layer, from, to int) error {
		for _, delta := range chain[1:] {
			if err := t.readSegments(ctx, delta.newSegmentReader(from, to), store.Delete, store.Load); err != nil {
				return err
			}
		}
		return nil
	})
}

// eachSegmentRange calls fn, in parallel, for ranges of stored segments that together
// cover this server's keys.
func (t *SparseTable) eachSegmentRange(ctx context.Context, stored *Stored, fn func(ctx context.Context, chain []*layer, from, to int) error) error {
	// Number the segments of all stored servers in turn. Each covers an equal
	// range of hashes, as each loading server does.
	segments, servers := stored.Servers*rowstore.Shards, t.place.Servers
	first := segments * t.place.Server / servers
	end := (segments*(t.place.Server+1) + servers - 1) / servers

	// More streams than cores hide the waits for storage, but each one reads a
	// chunk at either end twice, so none is short.
	const minStreams, minStreamBytes = 8, 16 << 20
	bytes := stored.Rows / int64(servers) * stored.chains[0][0].recordBytes()
	workers := min(max(runtime.GOMAXPROCS(0), minStreams), int(bytes/minStreamBytes)+1)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(workers)
	for each := (end - first + workers - 1) / workers; first < end; {
		chain, from := stored.chains[first/rowstore.Shards], first%rowstore.Shards
		to := min(from+each, from+end-first, rowstore.Shards)
		first += to - from
		group.Go(func() error { return fn(ctx, chain, from, to) })
	}
	return group.Wait()
}

func (t *SparseTable) readSegments(ctx context.Context, r *segmentReader, remove func([]uint64), add func(records []float32, server int)) error {
	defer r.close()
	for r.segment < r.end {
		err := r.readSegment(ctx, remove, func(records []float32) error {
			if t.format.geo && r.layer.Config.Trainers != t.config.Trainers {
				records = t.markForAll(records, r.layer.stride())
			}
			add(records, t.place.Server)
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// overlayRows copies staged rows over the table's, and releases them.
func (t *SparseTable) overlayRows(staged *rowstore.Store) {
	defer staged.Release()
	view := staged.Freeze()
	defer view.Close()
	t.cut.RLock()
	defer t.cut.RUnlock()
	buffer := view.Buffer()
	for shard := range rowstore.Shards {
		_ = view.Read(shard, buffer, func(records []float32) error { // fails only if this function does
			t.store.Load(records, t.place.Server)
			return nil
		})
	}
}
