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
}

// Stats returns the size of every table. It works at any time and starts no session.
func (c *Client) Stats(ctx context.Context) (map[string]TableStats, error) {
	var mu sync.Mutex
	totals := map[string]TableStats{}
	err := c.eachServer(ctx, func(ctx context.Context, server int) error {
		return c.retryWhileDown(ctx, server, func() error {
			reply, err := wire.NewTablesClient(c.conns[server]).Stats(ctx, &wire.Empty{})
			mu.Lock()
			defer mu.Unlock()
			addShares(totals, reply.GetTables())
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	return totals, nil
}

func addShares(totals map[string]TableStats, shares map[string]*wire.StatsReply_Table) {
	for name, share := range shares {
		totals[name] = TableStats{totals[name].Rows + share.Rows, totals[name].Bytes + share.Bytes}
	}
}
