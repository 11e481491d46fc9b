package ps

import (
	"cmp"
	"fmt"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

const maxServers = 1 << 16

// A Place says which share of a table is held here. The zero value holds all of
// it. A server's number need not be its rank in a checkpoint.
type Place struct {
	Server  int `json:"server" yaml:"server"`
	Servers int `json:"servers" yaml:"servers"`
}

func (p Place) withDefaults() Place {
	p.Servers = cmp.Or(p.Servers, 1)
	return p
}

func (p Place) validate() error {
	if p.Servers < 1 || p.Servers > maxServers {
		return fmt.Errorf("%d servers: a table has 1 to %d", p.Servers, maxServers)
	}
	if p.Server < 0 || p.Server >= p.Servers {
		return fmt.Errorf("server %d is not between 0 and %d", p.Server, p.Servers-1)
	}
	return nil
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

// CompareKeys orders keys as every Scan does. Scanning all servers in turn gives
// the same sequence however many there are.
func CompareKeys(a, b uint64) int { return cmp.Compare(rowrule.Mix(a), rowrule.Mix(b)) }

// DenseRange returns the elements of a dense table that one server holds. The
// last servers may hold none.
func DenseRange(size int, p Place) (start, end int) {
	each := size/p.withDefaults().Servers + 1
	return min(p.Server*each, size), min((p.Server+1)*each, size)
}
