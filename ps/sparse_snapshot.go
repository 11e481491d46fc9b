package ps

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"runtime"
	"slices"

	"github.com/google/uuid"
	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// A captureID identifies one call of Capture, and the Saver that made it.
type captureID struct{ id, writer string }

// Capture implements checkpoint.Snapshotter. It waits for the calls in progress
// and copies nothing: until the snapshot is released, a row is copied when it
// first changes. Pushes held in Sync mode are not part of it.
func (t *SparseTable) Capture(_ context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	meta := sparseMeta{ID: uuid.NewString()}
	t.cut.Lock()
	view, delta := t.store.Cut(req.Delta && req.Writer == t.previous.writer)
	if delta {
		meta.Parent = t.previous.id
	}
	meta.Day, t.previous = t.day, captureID{meta.ID, req.Writer}
	t.cut.Unlock()

	snapshot, err := t.snapshotOfView(view, meta)
	if err != nil {
		view.Close()
		return nil, err
	}
	snapshot.Release = view.Close
	return snapshot, nil
}

// snapshotOfView completes meta, and describes the files of a view.
func (t *SparseTable) snapshotOfView(view *rowstore.View, meta sparseMeta) (*checkpoint.Snapshot, error) {
	meta.header = header{Version: formatVersion, Place: t.place}
	meta.Config, meta.RowWidth, meta.Rows = t.config, t.format.RowWidth, view.Total()
	delta := meta.Parent != ""
	for shard := range rowstore.Shards {
		meta.Records = append(meta.Records, view.Len(shard))
		if delta {
			meta.Deleted = append(meta.Deleted, int64(len(view.Deleted(shard))))
		}
	}
	if meta.Export != "" {
		meta.Rows = sum(meta.Records)
	}
	// Files are written side by side, and one stream to a remote store is slow.
	const fileBytes = 64 << 20
	for meta.Files = 1; meta.Files < rowstore.Shards && sum(meta.Records)*meta.recordBytes() > int64(meta.Files)*fileBytes; {
		meta.Files *= 2
	}
	encoded, err := json.Marshal(meta)
	if err != nil {
		return nil, fmt.Errorf("describe sparse table: %w", err)
	}

	var files []checkpoint.File
	for i := range meta.Files {
		from, to := meta.segmentsOf(i)
		files = append(files, checkpoint.File{
			Name:     rowsFile(i),
			SizeHint: sum(meta.Records[from:to]) * meta.recordBytes(),
			Write:    func(ctx context.Context, w io.Writer) error { return writeRecords(ctx, w, view, &meta, from, to) },
		})
	}
	if deleted := sum(meta.Deleted); deleted > 0 {
		files = append(files, checkpoint.File{
			Name:     deletedFile,
			SizeHint: deleted * keyBytes,
			Write:    func(_ context.Context, w io.Writer) error { return writeDeleted(w, view) },
		})
	}
	return &checkpoint.Snapshot{Kind: SparseKind, Meta: encoded, Delta: delta, Files: files}, nil
}

func writeRecords(ctx context.Context, w io.Writer, view *rowstore.View, meta *sparseMeta, from, to int) error {
	buffer := view.Buffer()
	for shard := from; shard < to; shard++ {
		err := view.Read(shard, buffer, func(records []float32) error {
			if meta.Export == BaseExport {
				for record := range slices.Chunk(rowstore.Record(records), meta.stride()) {
					record.Row()[RowDeltaScore] = 0
				}
			}
			if _, err := w.Write(mem.Bytes(records)); err != nil {
				return err
			}
			return ctx.Err()
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func writeDeleted(w io.Writer, view *rowstore.View) error {
	for shard := range rowstore.Shards {
		if _, err := w.Write(mem.Bytes(view.Deleted(shard))); err != nil {
			return err
		}
	}
	return nil
}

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
		marked, day := t.markedKeys(store), stored.latestDay()
		staged.Apply = func() { t.replaceRows(store, marked, day) }
	}
	return staged, nil
}

// describeShape describes what decides the meaning of a row's floats.
func (c SparseConfig) describeShape() string {
	if c.Mode == Geo {
		return fmt.Sprintf("geo table of dim %d", c.Dim)
	}
	return fmt.Sprintf("sparse table of dim %d (%s weight, %s embedding)", c.Dim, c.Weight.Kind, c.Embedding.Kind)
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
