package tiered

import (
	"fmt"
	"math"
	"unsafe"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
)

// A state follows each row. On disk a record ends with its stamps.
type state struct {
	// Each stamp is the store's clock when the row was last changed, last changed by
	// anything but an export, and last exported.
	changedAt, trainedAt, servedAt uint32

	usage uint8 // how many more visits of the eviction hand the row survives
	flags flags
}

type flags uint8

const (
	isAbsent  flags = 1 << iota // the key has no row, on disk either
	isDirty                     // the disk's record is out of date
	isChanged                   // in its row, and not only in its stamps
	isTrained                   // by something other than an export
	isReserved
)

const (
	stampsWidth = 3
	stateWidth  = int(unsafe.Sizeof(state{}) / 4)
	maxUsage    = 3
)

// stateOf takes a row or a record that has room for a whole state.
func stateOf(row []float32) *state {
	return (*state)(unsafe.Pointer((*[stateWidth]float32)(row[len(row)-stateWidth:])))
}

func (st *state) has(f flags) bool { return st.flags&f != 0 }

// A layout has the lengths of one store's records.
type layout struct{ width, servers int }

func (l layout) stride() int    { return rowstore.KeyWidth + l.width }
func (l layout) hotStride() int { return l.stride() + stateWidth }

func (l layout) encode(record rowstore.Record) []byte {
	return mem.Bytes(record[:l.stride()+stampsWidth])
}

// decode fills a record of the hot stride.
func (l layout) decode(record rowstore.Record, value []byte) error {
	if len(value) != len(l.encode(record)) {
		return fmt.Errorf("a record on disk has %d bytes, want %d", len(value), len(l.encode(record)))
	}
	copy(l.encode(record), value)
	return nil
}

// position orders a server's keys as their hashes do, and starts with the shard.
func (l layout) position(key uint64) uint64 { return rowrule.Mix(key) * uint64(l.servers) }

const shardSpan = math.MaxUint64/rowstore.Shards + 1

// ShardAt returns the shard that a position lies in.
func ShardAt(position uint64) int { return int(position / shardSpan) }

// scanShard decodes each record of a shard into the same memory.
func (l layout) scanShard(from Reader, shard int, fn func(rowstore.Record) error) error {
	record := make(rowstore.Record, l.hotStride())
	return from.Scan(shard, func(_ uint64, value []byte) error {
		if err := l.decode(record, value); err != nil {
			return err
		}
		return fn(record)
	})
}
