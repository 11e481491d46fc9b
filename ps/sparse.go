package ps

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/ckpt/ckpt/ps/internal/rowstore"
)

// A SparseTable holds one server's share of a table of rows under uint64 keys.
//
// It is safe for concurrent use. A snapshot holds each call wholly or not at
// all. A call that returns an error has changed nothing.
type SparseTable struct {
	config SparseConfig
	format rowFormat
	place  Place

	// Every call holds cut for reading. Holding it for writing stops the table
	// between calls, to freeze it or to replace its rows.
	cut       sync.RWMutex
	store     *rowstore.Store
	previous  captureID // what the next delta would build on
	exporting bool
	// lastExport is the ID of the latest export, if that was committed.
	lastExport string

	mu     sync.Mutex // taken after cut
	held   []heldPush // in Sync mode
	marked [][]uint64 // in Geo mode, the keys marked for each trainer
	dates
}

type heldPush struct {
	trainer   int
	keys      []uint64
	gradients []float32
}

// NewSparseTable returns an empty table.
func NewSparseTable(config SparseConfig, place Place) (*SparseTable, error) {
	t := &SparseTable{config: config.WithDefaults(), place: place.withDefaults()}
	if err := cmp.Or(t.config.Validate(), t.place.validate()); err != nil {
		return nil, fmt.Errorf("sparse table: %w", err)
	}
	t.format = t.config.rowFormat()
	t.store, t.marked = t.newStore(), make([][]uint64, t.config.Trainers)
	return t, nil
}

func (t *SparseTable) newStore() *rowstore.Store {
	return rowstore.New(t.format.RowWidth, t.place.Servers)
}

// Config returns the table's configuration, with defaults filled in.
func (t *SparseTable) Config() SparseConfig { return t.config.WithDefaults() }

// Layout returns the widths of the table's calls.
func (t *SparseTable) Layout() Layout { return t.format.Layout }

// Stats is the size of one server's share of a sparse table.
type Stats struct {
	Rows int64 `json:"rows"`
	// Bytes is the memory held for rows and their index, including what deleted
	// rows and finished snapshots have left for reuse.
	Bytes int64 `json:"bytes"`
}

// Stats returns the table's size.
func (t *SparseTable) Stats() Stats {
	t.cut.RLock()
	defer t.cut.RUnlock()
	rows, bytes := t.store.Size()
	return Stats{Rows: rows, Bytes: bytes}
}

// Pull copies PullWidth floats for each key into values. An unknown key gives
// zeros and creates nothing.
func (t *SparseTable) Pull(keys []uint64, values []float32) error {
	start, width := t.format.pullStart, t.format.PullWidth
	if err := cmp.Or(checkWidth("pull", keys, values, width), t.place.checkKeys(keys)); err != nil {
		return err
	}
	t.cut.RLock()
	defer t.cut.RUnlock()
	pullRows(t.store, keys, values, start, width)
	return nil
}

func pullRows(store *rowstore.Store, keys []uint64, values []float32, start, width int) {
	store.Read(keys, func(i int, row []float32) {
		if row == nil {
			clear(nth(values, i, width))
		} else {
			copy(nth(values, i, width), row[start:])
		}
	})
}

// Push trains each key's row on its PushWidth gradients, creating the row if
// need be. A repeated key is trained once for each time, in order. Only Sync
// mode uses trainer.
func (t *SparseTable) Push(trainer int, keys []uint64, gradients []float32) error {
	if err := cmp.Or(t.format.checkPush(keys, gradients), t.place.checkKeys(keys)); err != nil {
		return err
	}
	t.cut.RLock()
	defer t.cut.RUnlock()
	switch t.config.Mode {
	case Sync:
		push := heldPush{trainer, slices.Clone(keys), slices.Clone(gradients)}
		t.mu.Lock()
		defer t.mu.Unlock()
		t.held = append(t.held, push)
	case Geo:
		t.pushGeo(keys, gradients)
	default:
		t.train(keys, gradients)
	}
	return nil
}

// Step applies the pushes held in Sync mode, in trainer order, so the result
// does not depend on which trainer pushed first.
func (t *SparseTable) Step() {
	t.cut.RLock()
	defer t.cut.RUnlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	slices.SortStableFunc(t.held, func(a, b heldPush) int { return cmp.Compare(a.trainer, b.trainer) })
	for _, push := range t.held {
		t.train(push.keys, push.gradients)
	}
	t.held = nil
}

func (t *SparseTable) train(keys []uint64, gradients []float32) {
	t.editRows(keys, func(i int, row []float32) {
		t.format.ctr.Update(keys[i], row, nth(gradients, i, t.format.PushWidth))
	})
}

// editRows lets fn change the row of each keys[i], creating those that are missing.
func (t *SparseTable) editRows(keys []uint64, fn func(i int, row []float32)) {
	t.store.Upsert(keys, func(i int, row []float32, created bool) {
		if created {
			t.format.init(keys[i], row)
		}
		fn(i, row)
	})
}

// Set overwrites what Pull returns, creating rows and embeddings if need be.
// It keeps optimizer state, and marks nothing in Geo mode.
func (t *SparseTable) Set(keys []uint64, values []float32) error {
	f := &t.format
	if err := cmp.Or(checkValues("set", keys, values, f.PullWidth), t.place.checkKeys(keys)); err != nil {
		return err
	}
	t.cut.RLock()
	defer t.cut.RUnlock()
	t.editRows(keys, func(i int, row []float32) {
		if !f.geo {
			if row[RowDim] == 0 {
				f.ctr.CreateEmbedding(keys[i], row, f.Dim)
			}
			row[RowDim] = float32(f.Dim)
		}
		copy(row[f.pullStart:], nth(values, i, f.PullWidth))
	})
	return nil
}

// Clear deletes every row, drops held pushes and forgets the day.
func (t *SparseTable) Clear() {
	t.replaceRows(t.newStore(), make([][]uint64, t.config.Trainers), dates{})
}

func (t *SparseTable) replaceRows(store *rowstore.Store, marked [][]uint64, dates dates) {
	t.cut.Lock()
	old := t.store
	t.store, t.held, t.marked, t.dates = store, nil, marked, dates
	t.cut.Unlock()
	old.Release() // snapshots in progress keep it alive
}
