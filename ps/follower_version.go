package ps

import (
	"cmp"
	"fmt"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
)

// A Version is a [Follower]'s tables as of one checkpoint. It is valid only during
// [Follower.Read], and must not be changed.
type Version struct {
	Info  checkpoint.Info
	Place Place
	// Dense and Sparse have the settings of each table, as they were saved.
	Dense  map[string]DenseConfig
	Sparse map[string]SparseConfig

	weights map[string][]float32
	rows    map[string]servedRows
}

// servedRows holds only the floats of each row that a pull returns.
type servedRows struct {
	store rowstore.Rows
	// inMemory is what store wraps, unless that has a disk.
	inMemory *rowstore.Store
	width    int
	// format is that of the whole rows, and ids has each stored server's newest layer.
	format *rowrule.Format
	ids    []string
}

// PullSparse is [SparseTable.Pull] for the named table.
func (v *Version) PullSparse(table string, keys []uint64, values []float32) error {
	rows, ok := v.rows[table]
	if !ok {
		return fmt.Errorf("checkpoint %d has no sparse table %.100q", v.Info.Number, table)
	}
	if err := cmp.Or(rowrule.CheckWidth("pull", keys, values, rows.width), v.Place.checkKeys(keys)); err != nil {
		return err
	}
	return rows.store.Read(keys, copyPulled(values, 0, rows.width))
}

// PullDense is [DenseTable.Pull] for the named table.
func (v *Version) PullDense(table string, weights []float32) error {
	held, ok := v.weights[table]
	if !ok {
		return fmt.Errorf("checkpoint %d has no dense table %.100q", v.Info.Number, table)
	}
	if len(weights) != len(held) {
		return fmt.Errorf("pull: got room for %d floats, want %d", len(weights), len(held))
	}
	copy(weights, held)
	return nil
}

// Stats returns the size of this replica's share of each table.
func (v *Version) Stats() map[string]Stats {
	stats := map[string]Stats{}
	for name, weights := range v.weights {
		stats[name] = Stats{Rows: int64(len(weights)), Bytes: 4 * int64(len(weights))}
	}
	for name, rows := range v.rows {
		count, bytes := rows.store.Size()
		stats[name] = Stats{Rows: count, Bytes: bytes}
	}
	return stats
}

func (v *Version) releaseAllBut(kept *Version) {
	for name, rows := range v.rows {
		if kept.rows[name].store != rows.store {
			rows.store.Release()
		}
	}
}
