package ps_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/disk"
)

var tierSeeds = flag.Uint64("tier-seeds", 6, "how many random runs to compare a table with a disk on")

// onDisk gives config a budget of about a hundred rows.
func onDisk(t testing.TB, config ps.SparseConfig) ps.SparseConfig {
	config.Memory, config.Disk = 16<<10, disk.Folder(t.TempDir())
	return config
}

// A twin is one of two tables that are given the same operations.
type twin struct {
	*ps.SparseTable
	saves, exports *root
	random         *rand.Rand
}

func newTwin(t *testing.T, config ps.SparseConfig, seed uint64) *twin {
	table := newSparse(t, config)
	t.Cleanup(table.Close)
	return &twin{table, newRoot(t), newRoot(t), rand.New(rand.NewPCG(seed, 0))}
}

func (w *twin) someKeys() []uint64 {
	return series(w.random.IntN(150), func(int) uint64 { return w.random.Uint64N(1 + w.random.Uint64N(1500)) })
}

// change makes one random call, and returns all that it gave.
func (w *twin) change(t *testing.T) any {
	keys, layout := w.someKeys(), w.Layout()
	switch choice := w.random.IntN(40); {
	case choice == 0:
		return w.Shrink()
	case choice == 1:
		w.Age(1)
	case choice == 2:
		require.NoError(t, w.Set(keys, repeat(len(keys)*layout.PullWidth, 0.5)))
	case choice == 3:
		require.NoError(t, w.Prefetch(keys))
	case choice < 7 && w.Config().Mode == ps.Geo:
		keys, values, err := w.PullGeo(choice % 2)
		require.NoError(t, err)
		return []any{keys, values}
	case choice < 7:
		fetched := fetch(t, w.SparseTable, keys...)
		trained := slices.Clone(fetched)
		for i := range keys {
			trained[i*layout.RowWidth+rowrule.Show] += 2
		}
		require.NoError(t, w.WriteBack(keys, fetched, trained))
		return fetched
	case choice < 14:
		w.Step()
	case choice < 20:
		return pull(t, w.SparseTable, keys...)
	default:
		require.NoError(t, w.Push(w.random.IntN(2), keys, gradientsFor(layout, w.random.Int(), keys)))
	}
	return w.Stats().Rows
}

// act is change, or else a save, an export or a load, with changes while it is open.
func (w *twin) act(t *testing.T) any {
	meanwhile := func() {
		for range w.random.IntN(6) {
			w.change(t)
		}
	}
	switch choice := w.random.IntN(30); {
	case choice < 3:
		src := w.saves.save(t, partsOf(w.SparseTable))
		if w.random.IntN(5) == 0 {
			meanwhile()
			restore(t, w.SparseTable, src)
		}
		return []any{openStored(t, src).Deltas, storedRows(t, src)}
	case choice < 6 && w.Config().Mode != ps.Geo:
		kind := []ps.ExportKind{ps.BaseExport, ps.DeltaExport, ps.DeltaExport}[choice-3]
		src := w.exports.export(t, w.SparseTable, kind, meanwhile)
		return []any{openStored(t, src).String(), storedBytes(src), storedRows(t, src)}
	case choice == 6:
		var rows []row
		require.NoError(t, w.Scan(func(key uint64, values []float32) error {
			if rows == nil {
				meanwhile()
			}
			return collect(&rows)(key, values)
		}))
		return rows
	}
	return w.change(t)
}

func TestADiskChangesNoResult(t *testing.T) {
	ageing := ps.SparseConfig{Dim: 2, DecayRate: 0.5, DeleteThreshold: 0.3, BaseThreshold: 0.5, DeltaThreshold: 0.4, DeleteAfterUnseenDays: new(2)}
	for seed := range *tierSeeds {
		config := ageing
		config.Mode = []ps.Mode{ps.Async, ps.Sync, ps.Async, ps.Sync, ps.Geo, ps.Async}[seed%6]
		config.AdmitAfter, config.Trainers = []int{0, 0, 4, 4, 0, 0}[seed%6], 2
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			want, got := newTwin(t, config, seed), newTwin(t, onDisk(t, config), seed)
			for i := range testenv.Cases(300) {
				require.Equal(t, want.act(t), got.act(t), "operation %d", i)
			}
			requireSameRows(t, scan(t, want.SparseTable), scan(t, got.SparseTable))
		})
	}
}

func TestATableMovesBetweenTiersAndServers(t *testing.T) {
	config, r := ps.SparseConfig{Dim: 2, DeleteThreshold: 0.25}, newRoot(t)
	folder := onDisk(t, config)
	tables := newServers(t, config, 2)
	for round, next := range []ps.SparseConfig{folder, folder, config} {
		tables.train(t, round, firstKeys(2000)...)
		r.save(t, partsOf(tables...))
		tables.train(t, round, firstKeys(2100)[1900:]...)
		tables[0].Shrink()
		src := r.save(t, partsOf(tables...))
		require.Equal(t, 1, openStored(t, src).Deltas)
		loaded := loadServers(t, next, 1+2*(round%2), src)
		requireSameRows(t, scan(t, tables...), scan(t, loaded...))
		for _, table := range tables {
			table.Close()
		}
		tables = loaded
	}
	left, err := os.ReadDir(string(folder.Disk.(disk.Folder)))
	require.NoError(t, err)
	require.Empty(t, left)
}

// Beyond a limit, a delta finds its rows by a scan, and too many deletions end the chain.
func TestLargeChangesOnDisk(t *testing.T) {
	config, r := onDisk(t, ps.SparseConfig{Dim: 1, DeleteAfterUnseenDays: new(0)}), newRoot(t)
	config.Memory = 4 << 20
	table, keys := newSparse(t, config), firstKeys(300_000)
	defer table.Close()
	servers{table}.train(t, 0, keys...)
	r.save(t, partsOf(table))
	table.Age(1)
	servers{table}.train(t, 1, keys[:10]...)
	delta := r.save(t, partsOf(table))
	require.Equal(t, 1, openStored(t, delta).Deltas)
	require.Equal(t, fetch(t, table, keys[5:20]...), fetch(t, loadServers(t, ps.SparseConfig{Dim: 1}, 1, delta)[0], keys[5:20]...))

	require.EqualValues(t, len(keys)-10, table.Shrink())
	full := r.save(t, partsOf(table))
	require.Zero(t, openStored(t, full).Deltas)
	require.Len(t, storedRows(t, full), 10)
}

func TestConcurrentCallsOnDiskLoseNoPush(t *testing.T) {
	const writers, rounds = 4, 40
	table, r := newSparse(t, onDisk(t, ps.SparseConfig{Dim: 1, Mode: ps.Geo})), newRoot(t)
	defer table.Close()
	var all sync.WaitGroup
	for writer := range writers {
		all.Go(func() {
			for round := range rounds {
				keys := firstKeys(1000)[(round+writer)%10*100:][:100]
				assert.NoError(t, table.Push(0, keys, repeat(100, 1)))
				assert.NoError(t, table.Pull(keys, make([]float32, 100)))
			}
		})
	}
	for range 5 {
		storedRows(t, r.save(t, partsOf(table)))
	}
	all.Wait()
	loaded := loadServers(t, ps.SparseConfig{Dim: 1, Mode: ps.Geo}, 1, r.save(t, partsOf(table)))
	require.Equal(t, repeat(1000, writers*rounds/10), pull(t, loaded[0], firstKeys(1000)...))
}

func TestAFollowerWithADiskHasTheTablesRows(t *testing.T) {
	t.Run("large", func(t *testing.T) { followOnDisk(t, 1900, 10) })
	t.Run("so small that a shrink is a small delta", func(t *testing.T) { followOnDisk(t, 12, 1) })
}

// followOnDisk starts with so many rows, and adds some in each round.
func followOnDisk(t *testing.T, rows, added int) {
	table, r := newSparse(t, ps.SparseConfig{Dim: 2, DeleteThreshold: 0.25}), newRoot(t)
	keys := firstKeys(rows + 10*added)
	servers{table}.train(t, 0, keys[:rows]...)
	r.save(t, partsOf(table))
	follower, err := ps.Follow(ctx, r.fs, ps.FollowerOptions{Interval: time.Millisecond, Disks: map[string]ps.SparseConfig{"0": onDisk(t, ps.SparseConfig{})}})
	require.NoError(t, err)
	defer follower.Close()
	for round := range 8 {
		servers{table}.train(t, round, keys[rows+(round-2)*added:][:2*added]...)
		if round == 4 {
			require.Positive(t, table.Shrink())
		}
		r.save(t, partsOf(table))
		got := make([]float32, len(keys)*table.Layout().PullWidth)
		deadline := time.Now().Add(2 * time.Minute)
		for number := int64(0); number != int64(round+2); time.Sleep(time.Millisecond) {
			require.True(t, time.Now().Before(deadline), "the follower stays at checkpoint %d", number)
			require.NoError(t, follower.Read(func(v *ps.Version) error {
				number = v.Info.Number
				return v.PullSparse("0", keys, got)
			}))
		}
		require.Equal(t, pull(t, table, keys...), got)
	}
}

func TestAFullTableRefusesOnlyNewKeys(t *testing.T) {
	for _, mode := range []ps.Mode{ps.Async, ps.Sync} {
		// A row takes 8 bytes for its key, 40 for its floats and 16 for the index.
		table := newSparse(t, ps.SparseConfig{Dim: 1, Mode: mode, Memory: 100 * 64, DeleteThreshold: 1000})
		push := func(keys ...uint64) error { return table.Push(0, keys, gradientsFor(table.Layout(), 0, keys)) }
		require.NoError(t, push(firstKeys(99)...))
		require.ErrorIs(t, push(5, 200, 201), ps.ErrFull)
		require.NoError(t, push(5, 200, 200))
		require.ErrorContains(t, table.Fetch([]uint64{201}, make([]float32, 10)), "holds 100 rows, it has 100, and the call adds 1")
		table.Step()
		before := scan(t, table)
		require.Len(t, before, 100)
		require.ErrorIs(t, push(5, 201), ps.ErrFull)
		table.Step()
		requireSameRows(t, before, scan(t, table))
		require.NoError(t, push(firstKeys(99)...))
		require.EqualValues(t, 3, table.Stats().Refused)

		_, err := newSparse(t, ps.SparseConfig{Dim: 1, Memory: 99 * 64}).Restore(ctx, saved(t, table))
		require.ErrorIs(t, err, ps.ErrFull)
		table.Step()
		require.EqualValues(t, 100, table.Shrink())
		require.NoError(t, push(firstKeys(300)[200:]...))
	}
}

func TestAdmissionCountsShowsAcrossLoads(t *testing.T) {
	config, r := ps.SparseConfig{Dim: 1, AdmitAfter: 3}, newRoot(t)
	tables := newServers(t, config, 2)
	show := func(keys ...uint64) {
		for _, key := range keys {
			require.NoError(t, tables[ps.ServerOf(key, len(tables))].Push(0, []uint64{key}, []float32{0, 1, 0, 0, 0}))
		}
	}
	show(1, 1, 1, 2, 3, 4)
	r.save(t, partsOf(tables...))
	show(2)
	tables = loadServers(t, config, 3, r.save(t, partsOf(tables...)))
	require.Equal(t, []uint64{1}, keysOf(scan(t, tables...)))
	show(2, 3)
	require.ElementsMatch(t, []uint64{1, 2}, keysOf(scan(t, tables...)))
	require.EqualValues(t, 1, pull(t, tables[ps.ServerOf(2, 3)], 2)[0], "only the admitting push trains")

	for _, table := range tables {
		table.Shrink()
	}
	show(3, 3, 4, 4, 4)
	require.ElementsMatch(t, []uint64{1, 2, 4}, keysOf(scan(t, tables...)))
	require.Len(t, scan(t, loadServers(t, ps.SparseConfig{Dim: 1}, 1, saved(t, tables...))...), 3)
}

func TestALoadInPlaceThatFailsLeavesNoHalfTable(t *testing.T) {
	table, r := newSparse(t, ps.SparseConfig{Dim: 1}), newRoot(t)
	servers{table}.train(t, 0, firstKeys(100)...)
	want := scan(t, table)
	r.save(t, partsOf(table))
	servers{table}.train(t, 1, firstKeys(200)...)

	staged, err := table.InPlace().Restore(ctx, r.source(t, 1))
	require.NoError(t, err)
	require.Len(t, scan(t, table), 200, "nothing is freed until every part has been checked")
	require.NoError(t, staged.Overwrite(ctx))
	staged.Discard()
	require.ErrorContains(t, table.Pull(nil, nil), "needs a load")
	_, err = table.Capture(ctx, checkpoint.CaptureRequest{})
	require.ErrorContains(t, err, "needs a load")
	_, err = table.Export(ps.BaseExport)
	require.ErrorContains(t, err, "needs a load")

	_, err = r.saver.LoadCheckpoint(ctx, partsOf(table.InPlace())...)
	require.NoError(t, err)
	requireSameRows(t, want, scan(t, table))
}
