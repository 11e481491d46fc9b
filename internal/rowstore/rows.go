package rowstore

import "errors"

// ErrFull is ps.ErrFull.
var ErrFull = errors.New("the table is full")

// Rows is where a table keeps its rows: in memory, or partly on disk. Its methods do what
// those of [Store] do. One that returns an error has changed no row.
type Rows interface {
	Size() (rows, bytes int64)
	Read(keys []uint64, fn func(i int, row []float32)) error
	Upsert(keys []uint64, fn func(i int, row []float32, created bool)) error
	// Sweep may call fn more than once for a row, and on several goroutines.
	Sweep(fn func(row []float32) (keep bool)) (deleted int64, err error)

	// Prefetch makes later calls for the keys faster, where it can.
	Prefetch(keys []uint64) error
	// Reserve sees to it that no Read or Upsert of the keys fails until EndReservations.
	// It holds on to the slice. Calls of the two must not overlap.
	Reserve(keys []uint64) error
	EndReservations()

	// These need the writers held back.
	Freeze() (Frozen, error)
	Cut(delta bool) (v Frozen, isDelta bool, err error)
	Export() (Exported, error)

	Release()
}

// Frozen is a [View] of any Rows.
type Frozen interface {
	Total() int64
	Len(shard int) int64
	Deleted(shard int) []uint64
	// IsSorted reports whether Read gives records in the order of their hashes.
	IsSorted() bool
	Buffer() []float32
	Read(shard int, buffer []float32, fn func(records []float32) error) error
	Close()
}

// Exported is an [Export] of any Rows.
type Exported interface {
	KnowsChanges() bool
	Select(delta bool, keep func(row []float32) bool) (Selected, error)
	Close()
}

// Selected is a [Selection] of any Rows. After Commit has failed, the next export knows no changes.
type Selected interface {
	Frozen
	Commit(column int, isLastUse bool) error
}
