package client

import (
	"context"
	"sync"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

// TableStats is the size of a table, over all servers.
type TableStats struct {
	// Rows counts a sparse table's rows or a dense table's weights.
	Rows  int64
	Bytes int64
	// Refused counts the calls that a server had no room for.
	Refused int64
}

// Stats returns the size of every table. It works at any time and starts no session.
func (c *Client) Stats(ctx context.Context) (map[string]TableStats, error) {
	totals := map[string]TableStats{}
	if err := c.eachStats(ctx, func(shares map[string]*wire.StatsReply_Table) { addShares(totals, shares) }); err != nil {
		return nil, err
	}
	return totals, nil
}

// Changes is the sum of [ps.SparseTable.Changes] over all servers.
func (t *Sparse) Changes(ctx context.Context) (sum uint64, err error) {
	err = t.client.eachStats(ctx, func(shares map[string]*wire.StatsReply_Table) { sum += shares[t.name].GetChanges() })
	return sum, err
}

// eachStats calls add for one server at a time.
func (c *Client) eachStats(ctx context.Context, add func(map[string]*wire.StatsReply_Table)) error {
	var mu sync.Mutex
	return c.eachServer(ctx, func(ctx context.Context, server int) error {
		return c.retryWhileDown(ctx, server, func() error {
			reply, err := wire.NewTablesClient(c.conns[server]).Stats(ctx, &wire.Empty{})
			mu.Lock()
			defer mu.Unlock()
			add(reply.GetTables())
			return err
		})
	})
}

func addShares(totals map[string]TableStats, shares map[string]*wire.StatsReply_Table) {
	for name, share := range shares {
		totals[name] = TableStats{totals[name].Rows + share.Rows, totals[name].Bytes + share.Bytes, totals[name].Refused + share.Refused}
	}
}
