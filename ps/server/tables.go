package server

import (
	"fmt"
	"maps"
	"slices"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// A table is what dense and sparse tables have in common.
type table interface {
	checkpoint.Snapshotter
	Step()
	Clear()
}

// tables is one server's share of every table, by name.
type tables map[string]table

func newTables(opts Options) (tables, error) {
	place := ps.Place{Server: opts.Index, Servers: len(opts.Servers)}
	all := tables{}
	var err error
	for name, config := range opts.Dense {
		all[name], err = ps.NewDenseTable(config, place)
		if err != nil {
			return nil, fmt.Errorf("table %q: %w", name, err)
		}
	}
	for name, config := range opts.Sparse {
		all[name], err = ps.NewSparseTable(config, place)
		if err != nil {
			return nil, fmt.Errorf("table %q: %w", name, err)
		}
	}
	return all, nil
}

// findTable returns the named table if it is a T.
func findTable[T table](all tables, name string) (T, error) {
	t, ok := all[name].(T)
	if !ok {
		return t, wire.Refuse(fmt.Errorf("there is no table %.100q of that kind", name))
	}
	return t, nil
}

func (all tables) parts() []checkpoint.Part {
	var parts []checkpoint.Part
	for _, name := range slices.Sorted(maps.Keys(all)) {
		parts = append(parts, checkpoint.Part{Name: name, State: all[name]})
	}
	return parts
}

// close deletes what the tables have on disk.
func (all tables) close() {
	for _, t := range all {
		if sparse, isSparse := t.(*ps.SparseTable); isSparse && sparse.Config().Disk != nil {
			sparse.Close()
		}
	}
}

// step applies the pushes that sync tables hold.
func (all tables) step() {
	for _, t := range all {
		t.Step()
	}
}

func isSync(t table) bool {
	switch t := t.(type) {
	case *ps.DenseTable:
		return t.Config().Mode == ps.Sync
	case *ps.SparseTable:
		return t.Config().Mode == ps.Sync
	}
	return false
}

func (all tables) stats() map[string]*wire.StatsReply_Table {
	stats := map[string]*wire.StatsReply_Table{}
	for name, t := range all {
		switch t := t.(type) {
		case *ps.DenseTable:
			stats[name] = &wire.StatsReply_Table{Rows: int64(t.Len()), Bytes: int64(4 * t.Len() * len(t.Config().Arrays()))}
		case *ps.SparseTable:
			s := t.Stats()
			stats[name] = &wire.StatsReply_Table{Rows: s.Rows, Bytes: s.Bytes, Refused: s.Refused, Changes: t.Changes()}
		}
	}
	return stats
}
