package convert

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"math"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
)

// A TableChange is a sparse table that differs.
type TableChange struct {
	Change
	AddedRows   int64 `json:"added_rows"`
	RemovedRows int64 `json:"removed_rows"`
	ChangedRows int64 `json:"changed_rows"`
	SameRows    int64 `json:"same_rows"`
	// Drift covers the weights and embeddings of rows on both sides, which counters
	// and optimizer state would drown. Its NaNs and infinities are those of any
	// column, and of added rows too.
	Drift Drift `json:"drift"`
	// LargestKey is the row with the largest change, if there is one.
	LargestKey *uint64 `json:"largest_key,omitempty,string"`

	// Columns from weightsStart up to weightsEnd count toward Drift.
	weightsStart, weightsEnd int
}

func (d *Diff) compareTables(ctx context.Context, part string, before, after *ps.Stored) error {
	c := TableChange{Change: Change{Name: part, Kind: Changed, Before: describeTable(before), After: describeTable(after)}}
	sameLayout := false
	switch {
	case before == nil:
		c.Kind = Added
	case after == nil:
		c.Kind = Removed
	case after.Sparse.Mode == ps.Geo:
		sameLayout, c.weightsEnd = before.Sparse.Layout() == after.Sparse.Layout(), after.Sparse.Dim
	default:
		sameLayout = before.Sparse.Layout().RowWidth == after.Sparse.Layout().RowWidth && c.Before == c.After
		c.weightsStart, c.weightsEnd = rowrule.Weight, after.Sparse.Layout().WeightState
	}

	err := joinRows(ctx, before, after, func(key uint64, x, y []float32) {
		switch {
		case y == nil:
			c.RemovedRows++
		case x == nil:
			c.AddedRows++
			c.inspectRow(y)
		case !sameLayout:
			c.ChangedRows++
			c.inspectRow(y)
		default:
			c.compareRow(key, x, y)
		}
	})
	c.Drift.finish()
	if sameLayout && c.AddedRows+c.RemovedRows+c.ChangedRows == 0 {
		d.SameTables++
	} else {
		d.Tables = append(d.Tables, c)
	}
	return err
}

// describeTable says what decides the meaning of a row's columns.
func describeTable(table *ps.Stored) string {
	switch {
	case table == nil:
		return ""
	case table.Sparse.Mode == ps.Geo:
		return fmt.Sprintf("dim %d, geo", table.Sparse.Dim)
	}
	return fmt.Sprintf("dim %d, %s/%s", table.Sparse.Dim, table.Sparse.Weight.Kind, table.Sparse.Embedding.Kind)
}

func (c *TableChange) inspectRow(row []float32) {
	for _, value := range row {
		c.Drift.countNew(0, float64(value))
	}
}

func (c *TableChange) compareRow(key uint64, before, after []float32) {
	same := true
	for i := range after {
		x, y, changed := float64(before[i]), float64(after[i]), math.Float32bits(before[i]) != math.Float32bits(after[i])
		same = same && !changed
		if i < c.weightsStart || i >= c.weightsEnd {
			c.Drift.countNew(x, y)
			continue
		}
		isLargest := c.Drift.add(x, y, changed)
		if isLargest {
			c.LargestKey = new(key)
		}
	}
	if same {
		c.SameRows++
	} else {
		c.ChangedRows++
	}
}

// joinRows visits every key of either table, with nil for a row that is missing.
func joinRows(ctx context.Context, before, after *ps.Stored, visit func(key uint64, before, after []float32)) error {
	var errBefore, errAfter error
	next, stop := iter.Pull2(rowsOf(ctx, before, &errBefore))
	defer stop()
	oldKey, oldRow, more := next()
	for key, row := range rowsOf(ctx, after, &errAfter) {
		for ; more && rowrule.Mix(oldKey) < rowrule.Mix(key); oldKey, oldRow, more = next() {
			visit(oldKey, oldRow, nil)
		}
		if errBefore != nil {
			break
		} else if more && oldKey == key {
			visit(key, oldRow, row)
			oldKey, oldRow, more = next()
		} else {
			visit(key, nil, row)
		}
	}
	for ; more && errAfter == nil; oldKey, oldRow, more = next() {
		visit(oldKey, oldRow, nil)
	}
	return cmp.Or(errBefore, errAfter)
}

// rowsOf yields the rows of a table, which may be nil, and leaves any error in err.
func rowsOf(ctx context.Context, table *ps.Stored, err *error) iter.Seq2[uint64, []float32] {
	errStopped := errors.New("stopped")
	return func(yield func(uint64, []float32) bool) {
		if table == nil {
			return
		}
		scanErr := table.Scan(ctx, func(key uint64, row []float32) error {
			if !yield(key, row) {
				return errStopped
			}
			return nil
		})
		if !errors.Is(scanErr, errStopped) {
			*err = scanErr
		}
	}
}
