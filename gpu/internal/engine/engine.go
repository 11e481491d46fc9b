// Package engine is the contract between the cache and its back ends, and the
// arithmetic that they must share to give identical bits.
package engine

import (
	"errors"
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/ckpt/ckpt/internal/rowrule"
)

// The sentinels of package gpu.
var (
	ErrBadBatch = errors.New("bad batch")
	ErrTooLarge = errors.New("not enough memory")
)

// Columns of a pulled or pushed row. A table's row holds the same values in the
// same order from rowrule.Show on.
const (
	Show = iota
	Click
	Weight
	Embedding
)

// Limits that keep every index within 32 bits.
const (
	MaxShardRows   = 1<<31 - 1
	MaxBatchValues = 1<<31 - 1
	MaxSlots       = 1<<16 - 1
)

// A Slot is one input feature.
type Slot struct{ ID, Dim int }

// Width is the number of floats pulled or pushed for each key of the slot.
func (s Slot) Width() int { return Embedding + s.Dim }

// Config is what a back end needs to know of the model. Both rules are AdaGrad.
type Config struct {
	Rule  rowrule.CTR
	Slots []Slot
}

// An Engine is an open back end. The cache makes one call at a time on it and
// its passes, with lengths already checked.
type Engine interface {
	// Shards is the number of parts that ShardOf splits keys into.
	Shards() int
	// NewPass indexes each shard's distinct non-zero keys, and makes room for
	// their rows in the same order. Another pass may exist meanwhile.
	NewPass(keys [][]uint64) (Pass, error)
	Close() error
}

// A Pass holds the rows of one working set.
type Pass interface {
	// Write and Read copy whole rows, starting at a shard's row first. Calls for
	// different shards may run at the same time.
	Write(shard, first int, rows []float32) error
	Read(shard, first int, rows []float32) error

	// Pull and Push take one slice for each slot. A Push that fails with
	// ErrBadBatch or ErrTooLarge changes no row.
	Pull(keys [][]uint64, values [][]float32) error
	Push(keys [][]uint64, gradients [][]float32, batchSize int) error
	// PushSums is Push for gradients that are in fixed point and within the limits already.
	PushSums(sums Sums) error

	Free() error
}

// Sums are partly summed gradients. A key may still occur more than once.
type Sums struct {
	Keys [][]uint64 // for each slot
	// For each key, slot after slot: Stride values, and how many of them count.
	Values []int64
	Widths []uint32
	Stride int
}

// Hash is unrelated to the hash that deals keys to servers and workers, so that one worker's
// keys spread over its whole index.
func Hash(key uint64) uint64 { return rowrule.Mix(key + 0x9e3779b97f4a7c15) }

// ShardOf uses the low half of a key's hash, and leaves the high half to the index.
func ShardOf(key uint64, shards int) int {
	return int(uint64(uint32(Hash(key))) * uint64(shards) >> 32)
}

// Buckets is the size of the index for a number of rows. At least half stay
// empty, so every probe ends.
func Buckets(rows int) int { return 2*rows + 1 }

// TooLarge reports that what, such as "a pass of 9 keys", does not fit.
func TooLarge(what, where string, need, available int64) error {
	return fmt.Errorf("%w: %s needs %s (%d bytes) on %s, which has %s available",
		ErrTooLarge, what, humanize.IBytes(uint64(need)), need, where, humanize.IBytes(uint64(max(available, 0))))
}
