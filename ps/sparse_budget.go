package ps

import (
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/ps/internal/tiered"
)

// ErrFull means that a sparse table has no room for more rows, in its memory budget or on
// its disk. The call has changed nothing.
var ErrFull = rowstore.ErrFull

// A Disk holds the rows that do not fit a table's memory budget. It is a Folder of package
// ps/disk.
type Disk interface {
	// Open is called by the table.
	Open(cacheBytes int64) (tiered.Cold, error)
}

const minMemory = 1 << 10

func (c SparseConfig) validateBudget() error {
	switch {
	case c.Disk != nil && c.Memory == 0:
		return errors.New("disk needs memory, the budget beyond which rows go there")
	case c.Memory != 0 && c.Memory < minMemory:
		return fmt.Errorf("memory is %d bytes, want a size such as 512MiB", c.Memory)
	case c.AdmitAfter > 0 && c.Mode == Geo:
		return errors.New("admit_after counts shows, which a geo table does not have")
	}
	return nil
}

// rowBudget is the part of the budget that the counts for admission leave.
func (c SparseConfig) rowBudget() int64 {
	if c.AdmitAfter > 0 {
		return c.Memory - c.waitingConfig().Memory
	}
	return c.Memory
}

func (t *SparseTable) maxRowsInMemory() int64 {
	return rowstore.MaxRows(t.format.RowWidth, t.config.rowBudget())
}

func (t *SparseTable) newRows() rowstore.Rows {
	if t.config.Disk != nil {
		return t.newTieredRows()
	}
	return rowstore.Cap(rowstore.New(t.format.RowWidth, t.place.Servers), t.maxRowsInMemory())
}

func (t *SparseTable) newTieredRows() *tiered.Store {
	return tiered.New(t.format.RowWidth, t.place.Servers, t.config.rowBudget(), t.config.Disk.Open)
}

// checkDisk finds a folder that cannot be used now, and not once the memory is full.
func (c SparseConfig) checkDisk() error {
	if c.Disk == nil {
		return nil
	}
	cold, err := c.Disk.Open(0)
	if err == nil {
		cold.Close()
	}
	return err
}

// Prefetch brings the keys' rows from the disk into memory, as many of the first as fit. It
// changes no row, and does nothing for a table without a disk.
func (t *SparseTable) Prefetch(keys []uint64) error {
	if err := t.place.checkKeys(keys); err != nil {
		return err
	}
	return t.change(func() error { return t.rows.Prefetch(keys) })
}

// Close frees the table's memory, and deletes what it has on disk, as soon as its snapshots
// are released. Later calls fail. A table without a disk need not be closed.
func (t *SparseTable) Close() {
	t.replaceRows(t.emptyContents(), nil, errors.New("the table is closed"))
}
