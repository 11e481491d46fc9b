package gpu

import (
	"context"

	"github.com/ckpt/ckpt/ps"
)

// A Table is the sparse table that a cache takes rows from and returns them to.
// The methods mean what those of [ps.SparseTable] do, and must be safe for
// concurrent use. A client's handle on a remote table is one; [Local] adapts a
// table in this process.
type Table interface {
	Config() ps.SparseConfig
	Fetch(ctx context.Context, keys []uint64, rows []float32) error
	WriteBack(ctx context.Context, keys []uint64, fetched, trained []float32) error
	SetDay(ctx context.Context, day int) error
	Peek(ctx context.Context, keys []uint64, rows []float32) error
	Prefetch(ctx context.Context, keys []uint64) error
	Changes(ctx context.Context) (uint64, error)
}

// Local returns table as a [Table].
func Local(table *ps.SparseTable) Table { return localTable{table} }

type localTable struct{ table *ps.SparseTable }

func (t localTable) Config() ps.SparseConfig { return t.table.Config() }

func (t localTable) Fetch(_ context.Context, keys []uint64, rows []float32) error {
	return t.table.Fetch(keys, rows)
}

func (t localTable) WriteBack(_ context.Context, keys []uint64, fetched, trained []float32) error {
	return t.table.WriteBack(keys, fetched, trained)
}

func (t localTable) SetDay(_ context.Context, day int) error {
	return t.table.TrySetDay(day)
}

func (t localTable) Peek(_ context.Context, keys []uint64, rows []float32) error {
	return t.table.Peek(keys, rows)
}

func (t localTable) Prefetch(_ context.Context, keys []uint64) error { return t.table.Prefetch(keys) }

func (t localTable) Changes(context.Context) (uint64, error) { return t.table.Changes(), nil }
