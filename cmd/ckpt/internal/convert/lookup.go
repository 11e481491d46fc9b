package convert

import (
	"context"
	"fmt"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
)

// Lookup finds whole rows of a stored sparse table, merged over ranks and deltas,
// and names their columns. The row of a key that the table lacks is nil. part may
// be empty if the checkpoint has one sparse table.
func Lookup(ctx context.Context, c *checkpoint.Checkpoint, part string, keys []uint64) (columns []string, rows [][]float32, err error) {
	table, err := openSparse(c, part)
	if err != nil {
		return nil, nil, err
	}
	rows = make([][]float32, len(keys))
	for i, key := range keys {
		rows[i], err = table.Lookup(ctx, key)
		if err != nil {
			return nil, nil, err
		}
	}
	return table.Sparse.RowFormat().Columns(), rows, nil
}

func openSparse(c *checkpoint.Checkpoint, part string) (*ps.Stored, error) {
	var tables []string
	for _, name := range c.Parts() {
		if c.Source(name).Shares[0].Kind == tableformat.SparseKind && (part == "" || part == name) {
			tables = append(tables, name)
		}
	}
	switch {
	case len(tables) == 1:
		return ps.OpenStored(c.Source(tables[0]))
	case len(tables) > 1:
		return nil, fmt.Errorf("checkpoint %d has the sparse tables %q; choose one with --part", c.Info.Number, tables)
	case part == "":
		return nil, fmt.Errorf("checkpoint %d has no sparse table", c.Info.Number)
	case c.Source(part) == nil:
		return nil, errNoPart(c, part)
	}
	return nil, fmt.Errorf("part %s of checkpoint %d is not a sparse table", part, c.Info.Number)
}
