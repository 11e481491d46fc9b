package ps

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps/internal/tiered"
)

// Pulls wait while changes are applied, so beyond this many a table is loaded afresh.
const maxChangesInPlace = 1 << 20

// A stagedVersion has been read, and is not being served yet. Where it shares rows with the
// current version, its changes are still to be applied to those.
type stagedVersion struct {
	Version
	reloaded []string
	disks    map[string]SparseConfig

	mu      sync.Mutex
	changes []func()
}

func (v *stagedVersion) applyChanges() {
	for _, change := range v.changes {
		change()
	}
	v.changes = nil
	v.endReservations()
}

func (v *stagedVersion) endReservations() {
	for _, rows := range v.rows {
		rows.store.EndReservations()
	}
}

// stageVersion reads what c changes. It leaves the current version as it is.
func (f *Follower) stageVersion(ctx context.Context, c *checkpoint.Checkpoint) (*stagedVersion, error) {
	names := f.options.Tables
	if len(names) == 0 {
		names = tableformat.TableNames(c)
	}
	if len(names) == 0 {
		return nil, incompatible.Errorf("checkpoint %d holds no tables", c.Info.Number)
	}
	next := &stagedVersion{disks: f.options.Disks, Version: Version{
		Info: c.Info, Dense: map[string]DenseConfig{}, Sparse: map[string]SparseConfig{},
		Place: f.options.Place, weights: map[string][]float32{}, rows: map[string]servedRows{},
	}}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		if err := next.stageTable(ctx, name, c.Source(name), f.version.rows[name]); err != nil {
			next.endReservations()
			next.releaseAllBut(f.version)
			return nil, fmt.Errorf("table %q of checkpoint %d: %w", name, c.Info.Number, err)
		}
	}
	return next, nil
}

func (v *stagedVersion) stageTable(ctx context.Context, name string, src *checkpoint.Source, current servedRows) error {
	if src == nil {
		return incompatible.Errorf("it is not there")
	}
	stored, err := OpenStored(src)
	switch {
	case err != nil:
		return err
	case stored.LacksBase:
		return incompatible.Errorf("it is a delta export that names no base; make a base export")
	case stored.Dense != nil:
		start, end := DenseRange(stored.Dense.Size, v.Place)
		v.Dense[name], v.weights[name] = *stored.Dense, make([]float32, end-start)
		return stored.ReadArray(ctx, "w", start, v.weights[name])
	}

	format := stored.Sparse.RowFormat()
	rows := servedRows{store: current.store, inMemory: current.inMemory, width: format.PullWidth, format: format}
	for _, chain := range stored.chains {
		rows.ids = append(rows.ids, chain[len(chain)-1].ID)
	}
	loader := rowLoader{stored, v.Place, rows.keepPulled}
	v.Sparse[name] = *stored.Sparse
	if current.canCatchUp(stored, v.Place, v.disks[name].Memory) {
		v.rows[name] = rows
		return v.stageChanges(ctx, loader, current)
	}
	v.reloaded = append(v.reloaded, name)
	if config := v.disks[name]; config.Disk != nil {
		store := tiered.New(rows.width, v.Place.Servers, config.Memory, config.Disk.Open)
		rows.store, err = store, loader.loadTiered(ctx, store)
	} else {
		rows.inMemory = rowstore.New(rows.width, v.Place.Servers)
		err = loader.load(ctx, rows.inMemory)
		rows.store = rowstore.Cap(rows.inMemory, math.MaxInt64)
	}
	v.rows[name] = rows
	return err
}

// keepPulled narrows records in place.
func (r servedRows) keepPulled(from *tableformat.Layer, records []float32) []float32 {
	narrowed := records[:0]
	for record := range slices.Chunk(records, from.Stride()) {
		narrowed = append(narrowed, record[:rowstore.KeyWidth]...)
		narrowed = append(narrowed, rowstore.Record(record).Row()[r.format.PullStart:][:r.width]...)
	}
	return narrowed
}

// newLayers returns what a stored server's chain has on top of r, if r is in that chain.
func (r servedRows) newLayers(chain []*tableformat.Layer) (layers []*tableformat.Layer, isInChain bool) {
	held := r.ids[chain[0].Server]
	i := slices.IndexFunc(chain, func(l *tableformat.Layer) bool { return l.ID == held })
	return chain[i+1:], i >= 0 && held != ""
}

func (r servedRows) canCatchUp(stored *Stored, place Place, budget int64) bool {
	if len(r.ids) != stored.Servers || r.width != stored.Sparse.Layout().PullWidth {
		return false
	}
	var records, deletions int64
	for _, chain := range stored.chains {
		layers, isInChain := r.newLayers(chain)
		if !isInChain {
			return false
		}
		for _, l := range layers {
			records, deletions = records+tableformat.Sum(l.Records), deletions+tableformat.Sum(l.Deleted)
		}
	}
	changes := (records + deletions) / int64(place.Servers)
	// With a disk, the changed rows are all held in memory until the switch, and none can be deleted.
	fits := r.inMemory != nil || deletions == 0 && changes <= rowstore.MaxRows(r.width, budget)/8
	return fits && changes <= maxChangesInPlace
}

func (v *stagedVersion) stageChanges(ctx context.Context, loader rowLoader, current servedRows) error {
	return loader.eachSegmentRange(ctx, usualStreams(), func(ctx context.Context, chain []*tableformat.Layer, from, to int) error {
		var changes []func()
		var forDisk []float32
		remove := func(keys []uint64) { changes = append(changes, func() { current.inMemory.Delete(keys) }) }
		add := func(records []float32, server int) {
			if current.inMemory == nil {
				forDisk = append(forDisk, records...)
				return
			}
			records = slices.Clone(records)
			changes = append(changes, func() { current.inMemory.Load(records, server) })
		}
		layers, _ := current.newLayers(chain)
		for _, delta := range layers {
			if err := loader.readSegments(ctx, delta, from, to, remove, add); err != nil {
				return err
			}
		}
		v.mu.Lock()
		defer v.mu.Unlock()
		if current.inMemory == nil {
			return v.reserveChanges(current, forDisk)
		}
		v.changes = append(v.changes, changes...)
		return nil
	})
}

// reserveChanges brings the rows that records will overwrite into memory, so that the switch
// needs no disk and cannot fail. The caller holds mu.
func (v *stagedVersion) reserveChanges(current servedRows, records []float32) error {
	var keys []uint64
	var rows [][]float32
	for record := range slices.Chunk(rowstore.Record(records), rowstore.KeyWidth+current.width) {
		if ServerOf(record.Key(), v.Place.Servers) == v.Place.Server {
			keys, rows = append(keys, record.Key()), append(rows, record.Row())
		}
	}
	v.changes = append(v.changes, func() {
		_ = current.store.Upsert(keys, func(i int, row []float32, _ bool) { copy(row, rows[i]) })
	})
	return current.store.Reserve(keys)
}
