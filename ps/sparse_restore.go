package ps

import (
	"context"
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/incompatible"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/internal/tableformat"
)

// Restore implements checkpoint.Snapshotter. It reads only the segments that
// hold this server's keys, whatever number of servers saved them, into a second
// copy of the table. The dimension and the kinds of rule must be as saved; other
// settings may differ.
//
// It loads in place if both copies do not fit its disk or, without one, its memory budget.
func (t *SparseTable) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	return t.restore(ctx, src, false)
}

// InPlace returns the table as a part whose load needs no second copy: it frees the old rows
// once every part has been checked, and then reads. From then until a load has succeeded,
// every call of the table fails, so that half a table is neither trained nor saved.
//
// A server loads so when its tables exceed half the free memory of its machine or container.
func (t *SparseTable) InPlace() checkpoint.Snapshotter { return inPlace{t} }

type inPlace struct{ *SparseTable }

func (t inPlace) Restore(ctx context.Context, src *checkpoint.Source) (*checkpoint.Staged, error) {
	return t.restore(ctx, src, true)
}

func (t *SparseTable) restore(ctx context.Context, src *checkpoint.Source, isInPlace bool) (*checkpoint.Staged, error) {
	stored, err := OpenStored(src)
	if err != nil {
		return nil, err
	}
	if err := t.checkFits(stored); err != nil {
		return nil, err
	}
	if stored.LacksBase {
		return t.stageOverlay(ctx, stored)
	}
	loading, err := t.newLoad(stored)
	if err != nil {
		return nil, err
	}
	staged := &checkpoint.Staged{Apply: loading.apply, Discard: loading.discard}
	rows := t.Stats().Rows
	hasDisk := t.config.Disk != nil
	if rows > 0 && (isInPlace || !hasDisk && rows > t.maxRowsInMemory()-t.shareOf(stored)) {
		staged.Overwrite = loading.readInPlace
		return staged, nil
	}
	err = loading.read(ctx)
	if err == nil {
		return staged, nil
	}
	loading.discard()
	if hasDisk && rows > 0 && errors.Is(err, ErrFull) {
		staged.Overwrite = loading.readInPlace
		return staged, nil
	}
	return nil, err
}

// newLoad checks the stored counts for admission, and reads nothing yet.
func (t *SparseTable) newLoad(stored *Stored) (*tableLoad, error) {
	loading := &tableLoad{table: t, stored: stored}
	if t.waiting == nil {
		return loading, nil
	}
	waiting, err := stored.openWaiting()
	if err != nil || waiting == nil {
		return loading, err
	}
	if err := t.waiting.checkFits(waiting); err != nil {
		return nil, fmt.Errorf("keys that wait for admission: %w", err)
	}
	loading.waiting = &tableLoad{table: t.waiting, stored: waiting}
	return loading, nil
}

// shareOf is about how many of the stored rows are this server's.
func (t *SparseTable) shareOf(stored *Stored) int64 {
	if stored.Servers != t.place.Servers {
		return stored.Rows / int64(t.place.Servers)
	}
	chain := stored.chains[t.place.Server]
	return chain[len(chain)-1].Rows
}

func (t *SparseTable) checkFits(stored *Stored) error {
	if have, want := stored.describeShape(), t.config.describeShape(); have != want {
		return incompatible.Errorf("stored as a %s, not a %s", have, want)
	}
	return t.checkRoomFor(t.shareOf(stored))
}

func (t *SparseTable) checkRoomFor(rows int64) error {
	if t.config.Disk != nil || rows <= t.maxRowsInMemory() {
		return nil
	}
	return fmt.Errorf("%w: the checkpoint has %d rows for this server, and its memory budget holds %d; raise that, or add a disk", ErrFull, rows, t.maxRowsInMemory())
}

// A tableLoad is a table's next contents.
type tableLoad struct {
	table    *SparseTable
	stored   *Stored
	contents contents
	waiting  *tableLoad
}

var errHalfLoaded = errors.New("the table needs a load: one in place has begun, and has not succeeded")

func (l *tableLoad) readInPlace(ctx context.Context) error {
	l.table.replaceRows(l.table.emptyContents(), nil, errHalfLoaded)
	return l.read(ctx)
}

func (l *tableLoad) read(ctx context.Context) (err error) {
	t := l.table
	l.contents.dates = tableformat.LatestDates(l.stored.chains)
	l.contents.rows, err = t.readRows(ctx, l.stored)
	if err != nil {
		return err
	}
	rows, _ := l.contents.rows.Size()
	if err := t.checkRoomFor(rows); err != nil {
		return err
	}
	l.contents.marked, err = t.markedKeys(l.contents.rows)
	if err != nil || l.waiting == nil {
		return err
	}
	return l.waiting.read(ctx)
}

func (t *SparseTable) readRows(ctx context.Context, stored *Stored) (rowstore.Rows, error) {
	loader := rowLoader{stored, t.place, t.convertMarks}
	if t.config.Disk != nil {
		store := t.newTieredRows()
		return store, loader.loadTiered(ctx, store)
	}
	store := rowstore.New(t.format.RowWidth, t.place.Servers)
	err := loader.load(ctx, store)
	return rowstore.Cap(store, t.maxRowsInMemory()), err
}

func (l *tableLoad) apply() {
	var waiting *contents
	if l.waiting != nil {
		waiting = &l.waiting.contents
	}
	l.table.replaceRows(l.contents, waiting, nil)
}

func (l *tableLoad) discard() {
	if l.contents.rows != nil {
		l.contents.rows.Release()
	}
	l.contents = contents{}
	if l.waiting != nil {
		l.waiting.discard()
	}
}

func (t *SparseTable) convertMarks(from *tableformat.Layer, records []float32) []float32 {
	if !t.format.Geo {
		return records
	}
	saved, _ := configOf([]*tableformat.Layer{from}) // OpenStored has checked it
	if saved.Trainers != t.config.Trainers {
		return t.markForAll(records, from.Stride())
	}
	return records
}

// stageOverlay reads a delta export that is to be laid over the table's rows.
func (t *SparseTable) stageOverlay(ctx context.Context, stored *Stored) (*checkpoint.Staged, error) {
	store := rowstore.New(t.format.RowWidth, t.place.Servers)
	if err := (rowLoader{stored, t.place, t.convertMarks}).load(ctx, store); err != nil {
		store.Release()
		return nil, err
	}
	staged := &checkpoint.Staged{Discard: store.Release}
	if t.config.Memory > 0 { // it may not fit
		staged.Overwrite, staged.Apply = func(context.Context) error { return t.overlayRows(store) }, store.Release
		return staged, nil
	}
	staged.Apply = func() {
		t.failOn(t.overlayRows(store))
		store.Release()
	}
	return staged, nil
}

func (t *SparseTable) overlayRows(staged *rowstore.Store) error {
	view := staged.Freeze()
	defer view.Close()
	var keys []uint64
	var rows []float32
	err := tableformat.ScanView(view, t.format.RowWidth, func(key uint64, row []float32) error {
		keys, rows = append(keys, key), append(rows, row...)
		return nil
	})
	if err != nil {
		return err
	}
	return t.use(func() error { return t.storeRows(keys, rows, t.format.RowWidth) })
}
