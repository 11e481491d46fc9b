package client

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// Export commits what is worth serving of the named tables, or of all, as one version in
// the servers' root for exports. It returns the number of that checkpoint. Tables that were
// in the previous version come along as deltas, so the newest version is always whole.
//
// One trainer calls it. For all servers to export the same step, the others must be
// waiting at a barrier.
func (c *Client) Export(ctx context.Context, kind ps.ExportKind, tables ...string) (number int64, err error) {
	if slices.ContainsFunc(tables, func(name string) bool { return name == "" || strings.Contains(name, ",") }) {
		return 0, refusef("%q are not all names of tables", tables)
	}
	req := &wire.TableRequest{Table: strings.Join(tables, ","), ExportKind: string(kind)}
	var storageErr error
	err = c.runChange(ctx, func(ctx context.Context, ch *change) error {
		result, err := ch.sendTable(ctx, 0, wire.Leader_Export_FullMethodName, req)
		number = result.Number
		if err != nil && ctx.Err() == nil && !wire.Unreachable(err) && !errors.Is(err, ErrInterrupted) {
			storageErr, err = err, nil // the tables are as they were, so training can go on
		}
		return err
	})
	return number, cmp.Or(err, storageErr)
}
