package ps

import (
	"cmp"
	"encoding/binary"
	"fmt"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/internal/tableformat"
)

// A Place says which share of a table is held here. The zero value holds all of
// it. A server's number need not be its rank in a checkpoint, but a save fails
// unless each share comes from exactly one rank.
type Place struct {
	Server  int `json:"server" yaml:"server"`
	Servers int `json:"servers" yaml:"servers"`
}

func (p Place) withDefaults() Place {
	p.Servers = cmp.Or(p.Servers, 1)
	return p
}

func (p Place) validate() error { return tableformat.Place(p).Validate() }

// asShard presents the place as one element of an array of all places, with the rank as its
// value. A save then fails unless each place is held by one rank, without which it could not load.
func (p Place) asShard(rank int) []checkpoint.Shard {
	return []checkpoint.Shard{{
		Name: "ps.Place", Type: "I64", Whole: []int64{int64(p.Servers)},
		Offset: []int64{int64(p.Server)}, Shape: []int64{1},
		Data: binary.LittleEndian.AppendUint64(nil, uint64(rank)),
	}}
}

func (p Place) checkKeys(keys []uint64) error {
	if p.Servers == 1 {
		return nil
	}
	for _, key := range keys {
		if server := ServerOf(key, p.Servers); server != p.Server {
			return fmt.Errorf("key %d belongs to server %d of %d, not to server %d", key, server, p.Servers, p.Server)
		}
	}
	return nil
}

// ServerOf returns the server that holds key. Each server holds one range of
// key hashes, so patterns in the keys do not unbalance them.
func ServerOf(key uint64, servers int) int {
	server, _ := rowstore.Locate(rowrule.Mix(key), servers)
	return server
}

// DenseRange returns the elements of a dense table that one server holds. The
// last servers may hold none.
func DenseRange(size int, p Place) (start, end int) {
	each := size/p.withDefaults().Servers + 1
	return min(p.Server*each, size), min((p.Server+1)*each, size)
}
