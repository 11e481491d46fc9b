package ps

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/rowstore"
	"github.com/ckpt/ckpt/internal/tableformat"
)

// A SparseTable holds one server's share of a table of rows under uint64 keys.
//
// It is safe for concurrent use. A snapshot holds each call wholly or not at
// all. A call that returns an error has changed nothing.
//
// Past its first 4 MiB it lives outside the Go heap. Memory that Shrink or a finished snapshot
// frees is reused for new rows; Clear and a load return it to the system.
type SparseTable struct {
	config SparseConfig
	format *rowrule.Format
	place  Place

	// Every call holds cut for reading. Holding it for writing stops the table
	// between calls, to freeze it or to replace its rows.
	cut       sync.RWMutex
	previous  captureID // what the next delta would build on
	exporting bool
	// lastExport is the ID of the latest export, if that was committed.
	lastExport string

	mu sync.Mutex // taken after cut
	contents
	// waiting counts the shows of keys that are not admitted yet. It is nil if all are.
	waiting *SparseTable

	// failure, once set, fails every call until the contents are replaced.
	failure atomic.Pointer[error]
	changes atomic.Uint64
	refused atomic.Int64
}

// contents is what a load replaces. All but rows is guarded by the table's mu.
type contents struct {
	rows   rowstore.Rows
	held   []heldPush // in Sync mode
	marked [][]uint64 // in Geo mode, the keys marked for each trainer
	// heldShows is, for keys that wait for admission, at least the shows in the held pushes.
	heldShows map[uint64]float64
	dates     tableformat.Dates
}

// NewSparseTable returns an empty table.
func NewSparseTable(config SparseConfig, place Place) (*SparseTable, error) {
	config, place = config.WithDefaults(), place.withDefaults()
	if err := cmp.Or(config.Validate(), place.validate()); err != nil {
		return nil, fmt.Errorf("sparse table: %w", err)
	}
	t := newSparseTable(config, place)
	if err := config.checkDisk(); err != nil {
		return nil, fmt.Errorf("sparse table: %w", err)
	}
	return t, nil
}

func newSparseTable(config SparseConfig, place Place) *SparseTable {
	t := &SparseTable{config: config, place: place, format: config.RowFormat()}
	t.contents = t.emptyContents()
	t.changes.Store(rand.Uint64())
	if config.AdmitAfter > 0 {
		t.waiting = newSparseTable(config.waitingConfig(), place)
	}
	return t
}

func (t *SparseTable) emptyContents() contents {
	return contents{rows: t.newRows(), marked: make([][]uint64, t.config.Trainers)}
}

// Config returns the table's configuration, with defaults filled in.
func (t *SparseTable) Config() SparseConfig { return t.config.WithDefaults() }

// Layout returns the widths of the table's calls.
func (t *SparseTable) Layout() Layout { return Layout(t.format.Layout) }

// Stats is the size of one server's share of a sparse table.
type Stats struct {
	Rows int64 `json:"rows"`
	// Bytes is the memory held for rows and their index, including what deleted
	// rows and finished snapshots have left for reuse.
	Bytes int64 `json:"bytes"`
	// Refused counts the calls that have failed with ErrFull.
	Refused int64 `json:"refused,omitempty"`
}

// Stats returns the table's size.
func (t *SparseTable) Stats() Stats {
	t.cut.RLock()
	defer t.cut.RUnlock()
	rows, bytes := t.rows.Size()
	if t.waiting != nil {
		bytes += t.waiting.Stats().Bytes
	}
	return Stats{Rows: rows, Bytes: bytes, Refused: t.refused.Load()}
}

// Pull copies PullWidth floats for each key into values. An unknown key gives
// zeros and creates nothing.
func (t *SparseTable) Pull(keys []uint64, values []float32) error {
	start, width := t.format.PullStart, t.format.PullWidth
	if err := cmp.Or(rowrule.CheckWidth("pull", keys, values, width), t.place.checkKeys(keys)); err != nil {
		return err
	}
	return t.use(func() error { return t.rows.Read(keys, copyPulled(values, start, width)) })
}

func copyPulled(values []float32, start, width int) func(i int, row []float32) {
	return func(i int, row []float32) {
		if row == nil {
			clear(nth(values, i, width))
		} else {
			copy(nth(values, i, width), row[start:])
		}
	}
}

// editRows lets fn change the row of each keys[i], creating those that are missing.
func (t *SparseTable) editRows(keys []uint64, fn func(i int, row []float32)) error {
	return t.upsert(keys, func(i int, row []float32, created bool) {
		if created {
			t.format.Init(keys[i], row)
		}
		fn(i, row)
	})
}

func (t *SparseTable) upsert(keys []uint64, fn func(i int, row []float32, created bool)) error {
	err := t.rows.Upsert(keys, fn)
	if err == nil {
		t.changes.Add(uint64(len(keys)))
	}
	return err
}

// Set overwrites what Pull returns, creating rows and embeddings if need be.
// It keeps optimizer state, and marks nothing in Geo mode.
func (t *SparseTable) Set(keys []uint64, values []float32) error {
	f := t.format
	if err := cmp.Or(rowrule.CheckValues("set", keys, values, f.PullWidth), t.place.checkKeys(keys)); err != nil {
		return err
	}
	set := func(i int, row []float32) {
		if !f.Geo {
			if row[rowrule.Dim] == 0 {
				f.CTR.CreateEmbedding(keys[i], row, f.Dim)
			}
			row[rowrule.Dim] = float32(f.Dim)
		}
		copy(row[f.PullStart:], nth(values, i, f.PullWidth))
	}
	return t.change(func() error { return t.editRows(keys, set) })
}

// Clear deletes every row, drops held pushes and forgets the day.
func (t *SparseTable) Clear() { t.replaceRows(t.emptyContents(), nil, nil) }

// replaceRows sets the counts for admission and the failure at the same moment. Either may be nil.
func (t *SparseTable) replaceRows(next contents, waiting *contents, failure error) {
	t.cut.Lock()
	if waiting != nil {
		t.waiting.replaceRows(*waiting, nil, nil)
	} else if t.waiting != nil {
		t.waiting.Clear()
	}
	old := t.rows
	t.contents = next
	t.failure.Store(nil)
	if failure != nil {
		t.failure.Store(&failure)
	}
	t.changes.Add(1)
	t.cut.Unlock()
	old.Release() // snapshots in progress keep it alive
}
