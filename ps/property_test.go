package ps_test

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/trainstatus"
)

// churn changes a table in one random way.
func churn(t assert.TestingT, random *rand.Rand, table *ps.SparseTable) {
	keys := series(1+random.IntN(40), func(int) uint64 { return random.Uint64N(1500) })
	switch random.IntN(20) {
	case 0:
		table.Shrink()
	case 1, 2, 3: // the next Shrink deletes these
		layout := table.Layout()
		rows := make([]float32, len(keys)*layout.RowWidth)
		assert.NoError(t, table.Fetch(keys, rows))
		for i := range keys {
			rows[i*layout.RowWidth+rowrule.UnseenDays] = 1000
		}
		assert.NoError(t, setRows(table, keys, rows))
	default:
		assert.NoError(t, table.Push(0, keys, gradientsFor(table.Layout(), random.Int(), keys)))
	}
}

// A witness notes a table's rows each time the table is captured. Writers wait
// for that, but not for the snapshot to be written.
type witness struct {
	*ps.SparseTable
	t       *testing.T
	writers sync.RWMutex
	rows    []row
}

func (w *witness) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	w.writers.Lock()
	defer w.writers.Unlock()
	w.rows = scan(w.t, w.SparseTable)
	return w.SparseTable.Capture(ctx, req)
}

func TestBasePlusDeltasEqualsAFullSnapshot(t *testing.T) {
	var deltas, failures int
	for seed := range uint64(4) {
		random := rand.New(rand.NewPCG(seed, 0))
		config := withRule(ruleKinds[seed%4])
		table := &witness{SparseTable: newSparse(t, config), t: t}

		// The storage itself changes the table before each file is written, so every
		// save races with writers however the goroutines are scheduled.
		var failNext atomic.Bool
		var files atomic.Uint64
		disk := memfs.NewDisk()
		r := openRoot(t, fstest.Intercept(disk, func(_ context.Context, call fstest.Call) error {
			if call.Op != "Create" || !strings.Contains(call.Name, "rows-") {
				return nil
			}
			if call.Phase == fstest.Before {
				random := rand.New(rand.NewPCG(seed, files.Add(1)))
				for range 15 {
					churn(t, random, table.SparseTable)
				}
			} else if failNext.Swap(false) {
				return errors.New("disk full")
			}
			return nil
		}), checkpoint.Options{Deltas: true, MaxChain: 6, Keep: checkpoint.Policy{Last: 1}})

		var saving sync.WaitGroup
		for range 25 {
			for range 2 {
				random := rand.New(rand.NewPCG(random.Uint64(), 0))
				saving.Go(func() {
					for range 20 {
						table.writers.RLock()
						churn(t, random, table.SparseTable)
						table.writers.RUnlock()
						runtime.Gosched()
					}
				})
			}
			fail := random.IntN(6) == 0
			failNext.Store(fail)
			info, err := r.saver.SaveCheckpoint(ctx, trainstatus.Status{}, partsOf(table)...)
			saving.Wait()
			if fail {
				require.ErrorContains(t, err, "disk full")
				failures++
				continue
			}
			require.NoError(t, err)

			src := r.source(t, info.Number)
			deltas += min(openStored(t, src).Deltas, 1)
			requireSameRows(t, table.rows, storedRows(t, src))
			loaded := loadServers(t, config, 1+random.IntN(3), src)
			requireSameRows(t, table.rows, scan(t, loaded...))
			requireSameRows(t, table.rows, series(len(table.rows), func(i int) row { // through the index
				key := table.rows[i].Key
				return newRow(key, fetch(t, loaded[ps.ServerOf(key, len(loaded))], key))
			}))
			switch random.IntN(15) {
			case 0:
				restore(t, table, src)
			case 1:
				table.Clear()
			}
		}
		require.NoError(t, r.saver.Close())
	}
	require.Greater(t, deltas, 25) // about 38, as the writers are scheduled
	require.Greater(t, failures, 6)
}

// countingFS counts the bytes read from rows files.
type countingFS struct {
	fs.FS
	bytes *atomic.Int64
}

func (c countingFS) Open(ctx context.Context, name string, offset, length int64) (io.ReadCloser, error) {
	if strings.Contains(name, "rows-") {
		c.bytes.Add(length)
	}
	return c.FS.Open(ctx, name, offset, length)
}

func TestLargeTableIsSplitAndEachServerReadsItsShare(t *testing.T) {
	config := ps.SparseConfig{Dim: 1000, Mode: ps.Geo}
	table, r := newServers(t, config, 1), newRoot(t)
	keys, rows := firstKeys(18_000), make([]float32, 18_000*1000)
	require.NoError(t, table[0].Fetch(keys, rows))
	table.train(t, 0, keys[:300]...)
	files := r.save(t, partsOf(table...)).Shares[0].Files
	require.Len(t, files, 2)

	var read atomic.Int64
	r.fs = countingFS{r.fs, &read}
	latest, err := checkpoint.Store{FS: r.fs}.List(ctx)
	require.NoError(t, err)
	src := r.source(t, latest[0].Number)
	loaded := newServers(t, config, 3)
	for _, server := range loaded {
		read.Store(0)
		restore(t, server, src)
		require.InDelta(t, 0.4, float64(read.Load())/float64(files[0].Size()+files[1].Size()), 0.08)
	}
	require.EqualValues(t, len(keys), loaded[0].Stats().Rows+loaded[1].Stats().Rows+loaded[2].Stats().Rows)
	for _, key := range keys[:300] {
		require.True(t, slices.Equal(pull(t, table[0], key), pull(t, loaded[ps.ServerOf(key, 3)], key)))
	}
}
