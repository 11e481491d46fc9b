package ps_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/trainstatus"
)

var ctx = context.Background()

// A root saves each server of a table as a part of its own, which spares the
// tests that try many server counts a process for each.
type root struct {
	fs    fs.FS
	saver *checkpoint.Saver
}

func openRoot(t require.TestingT, fsys fs.FS, options checkpoint.Options) *root {
	saver, err := checkpoint.Open(ctx, fsys, options)
	require.NoError(t, err)
	return &root{fsys, saver}
}

func newRoot(t *testing.T) *root {
	r := openRoot(t, memfs.NewDisk(), checkpoint.Options{Deltas: true})
	t.Cleanup(func() { require.NoError(t, r.saver.Close()) })
	return r
}

func partsOf[T checkpoint.Snapshotter](states ...T) []checkpoint.Part {
	return series(len(states), func(i int) checkpoint.Part {
		state := checkpoint.Snapshotter(states[i])
		switch state.(type) {
		case *ps.SparseTable, *ps.DenseTable:
			state = loneShare{state}
		}
		return checkpoint.Part{Name: fmt.Sprint(i), State: state}
	})
}

// A loneShare can be saved without the other shares of its table.
type loneShare struct{ checkpoint.Snapshotter }

func (s loneShare) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	snapshot, err := s.Snapshotter.Capture(ctx, req)
	if err == nil {
		snapshot.Shards = nil
	}
	return snapshot, err
}

func (r *root) save(t require.TestingT, parts []checkpoint.Part) *checkpoint.Source {
	info, err := r.saver.SaveCheckpoint(ctx, trainstatus.Status{}, parts...)
	require.NoError(t, err)
	return r.source(t, info.Number)
}

func (r *root) source(t require.TestingT, number int64) *checkpoint.Source {
	stored, err := checkpoint.Store{FS: r.fs}.Inspect(ctx, number)
	require.NoError(t, err)
	merged := &checkpoint.Source{WorldSize: 1}
	for _, name := range stored.Parts() {
		src := stored.Source(name)
		merged.Shares = append(merged.Shares, src.Shares...)
	}
	return merged
}

func saved[T checkpoint.Snapshotter](t *testing.T, states ...T) *checkpoint.Source {
	return newRoot(t).save(t, partsOf(states...))
}

func exported(t *testing.T, table *ps.SparseTable, kind ps.ExportKind) *checkpoint.Source {
	export, err := table.Export(kind)
	require.NoError(t, err)
	defer export.Commit()
	return saved(t, export)
}

func restore(t require.TestingT, state checkpoint.Snapshotter, src *checkpoint.Source) {
	staged, err := state.Restore(ctx, src)
	require.NoError(t, err)
	staged.Apply()
}

func openStored(t require.TestingT, src *checkpoint.Source) *ps.Stored {
	stored, err := ps.OpenStored(src)
	require.NoError(t, err)
	return stored
}

func storedRows(t require.TestingT, src *checkpoint.Source) (rows []row) {
	stored := openStored(t, src)
	require.NoError(t, stored.Scan(ctx, collect(&rows)))
	require.EqualValues(t, len(rows), stored.Rows)
	return rows
}

func loadServers(t require.TestingT, config ps.SparseConfig, n int, src *checkpoint.Source) servers {
	loaded := newServers(t, config, n)
	for _, table := range loaded {
		restore(t, table, src)
	}
	return loaded
}

func contents(t *testing.T, snapshot *checkpoint.Snapshot) []byte {
	var all bytes.Buffer
	for _, file := range snapshot.Files {
		before := all.Len()
		require.NoError(t, file.Write(ctx, &all))
		require.EqualValues(t, file.SizeHint, all.Len()-before)
	}
	return all.Bytes()
}

// makeStale sets a row up to be deleted by the next Shrink.
func (s servers) makeStale(t require.TestingT, keys ...uint64) {
	for _, key := range keys {
		table := s[ps.ServerOf(key, len(s))]
		row := fetch(t, table, key)
		row[rowrule.UnseenDays] = 1000
		require.NoError(t, setRows(table, []uint64{key}, row))
	}
}

func (s servers) remove(t require.TestingT, keys ...uint64) {
	s.makeStale(t, keys...)
	for _, table := range s {
		table.Shrink()
	}
}

func TestSparseLoadsOnAnyNumberOfServers(t *testing.T) {
	config := withRule(ps.AdamRule)
	for _, n := range []int{1, 2, 3, 7} {
		before, r := newServers(t, config, n), newRoot(t)
		before.train(t, 0, firstKeys(1000)...)
		r.save(t, partsOf(before...))
		before.remove(t, firstKeys(200)...)
		before.train(t, 1, firstKeys(1100)[900:]...)
		before.train(t, 2, 3, 4)
		src := r.save(t, partsOf(before...))
		want := scan(t, before...)
		require.Equal(t, 1, openStored(t, src).Deltas)
		requireSameRows(t, want, storedRows(t, src))

		for _, m := range []int{1, 2, 3, 5, 70} {
			requireSameRows(t, want, scan(t, loadServers(t, config, m, src)...))
		}
	}
}

func TestDenseLoadsOnAnyNumberOfServers(t *testing.T) {
	config := ps.DenseConfig{Size: 10, Optimizer: ps.Adam, Initializer: ps.Gaussian(1, 0, 1)}
	push := func(tables []*ps.DenseTable) {
		for i, table := range tables {
			start, end := ps.DenseRange(config.Size, ps.Place{Server: i, Servers: len(tables)})
			require.NoError(t, table.Push(0, timesGradient(0.3)[start:end]))
		}
	}
	for _, n := range []int{1, 3, 12} {
		before := newDenseServers(t, config, n)
		for _, table := range before {
			require.NoError(t, table.SetRateScale(0.7))
		}
		push(before)
		src := saved(t, before...)
		push(before)
		for _, m := range []int{1, 2, 4, 13} {
			after := newDenseServers(t, config, m)
			for _, table := range after {
				restore(t, table, src)
			}
			push(after)
			require.Equal(t, allWeights(t, before), allWeights(t, after), "%d to %d", n, m)
		}

		stored, moments := openStored(t, src), make([]float32, 6)
		require.NoError(t, stored.ReadArray(ctx, "m", 3, moments))
		require.InDeltaSlice(t, timesGradient(0.03)[3:9], moments, 1e-6)
		require.Error(t, stored.ReadArray(ctx, "m", 5, moments))
		require.Error(t, stored.ReadArray(ctx, "g2sum", 0, moments))
	}
}

func TestRanksSaveAndLoadTogether(t *testing.T) {
	disk, config := memfs.NewDisk(), withRule(ps.AdaGradRule)
	asRanks := func(launch string, tables servers, fn func(*checkpoint.Saver, checkpoint.Part) error) {
		var ranks errgroup.Group
		for i, table := range tables {
			ranks.Go(func() error {
				rank := len(tables) - 1 - i // not the server's number
				saver, err := checkpoint.Open(ctx, disk, checkpoint.Options{Ranks: checkpoint.Ranks{Rank: rank, WorldSize: len(tables), Launch: launch}})
				if err != nil {
					return err
				}
				return errors.Join(fn(saver, checkpoint.Part{Name: "users", State: table}), saver.Close())
			})
		}
		require.NoError(t, ranks.Wait())
	}
	two, three := newServers(t, config, 2), newServers(t, config, 3)
	two.train(t, 0, firstKeys(500)...)
	asRanks("first", two, func(saver *checkpoint.Saver, part checkpoint.Part) error {
		_, err := saver.SaveCheckpoint(ctx, trainstatus.Status{}, part)
		return err
	})
	asRanks("second", three, func(saver *checkpoint.Saver, part checkpoint.Part) error {
		_, err := saver.LoadCheckpoint(ctx, part)
		return err
	})
	requireSameRows(t, scan(t, two...), scan(t, three...))
}

func TestSnapshotIsUnchangedUntilReleased(t *testing.T) {
	sparse := newServers(t, withRule(ps.AdamRule), 1)
	sparse.train(t, 0, firstKeys(3000)...)
	dense := newDense(t, ps.DenseConfig{Size: 10, Optimizer: ps.Adam})
	for _, delta := range []bool{false, true} {
		for _, state := range []checkpoint.Snapshotter{sparse[0], dense} {
			snapshot, err := state.Capture(ctx, checkpoint.CaptureRequest{Async: true, Delta: delta, Writer: "w"})
			require.NoError(t, err)
			want := contents(t, snapshot)
			require.NotEmpty(t, want)

			require.NoError(t, dense.Push(0, timesGradient(1)))
			sparse.train(t, 1, firstKeys(4000)[2000:]...)
			sparse.remove(t, firstKeys(2500)[500:]...)
			sparse.train(t, 2, firstKeys(1000)...)
			sparse[0].Age(1)
			require.True(t, bytes.Equal(want, contents(t, snapshot)))
			snapshot.Release()
		}
	}
}

// Every push touches all keys, so a snapshot that splits one has unequal rows.
func TestSnapshotHoldsWholePushes(t *testing.T) {
	table, keys, r := newSparse(t, ps.SparseConfig{Dim: 2}), firstKeys(500), newRoot(t)
	gradients := repeat(len(keys), 0, 1, 0, 1, 1, 1)
	require.NoError(t, table.Set(keys, repeat(5*len(keys), 0)))
	pushing, stop := context.WithCancel(ctx)
	var pushers sync.WaitGroup
	defer pushers.Wait()
	defer stop()
	for range 2 {
		pushers.Go(func() {
			for pushing.Err() == nil {
				assert.NoError(t, table.Push(0, keys, gradients))
				runtime.Gosched()
			}
		})
	}
	for range 20 {
		rows := storedRows(t, r.save(t, partsOf(table)))
		for _, row := range rows {
			require.Equal(t, rows[0].Bits, row.Bits)
		}
	}
}

func TestDeltaHoldsOnlyChangedAndDeletedRows(t *testing.T) {
	table, r := newServers(t, ps.SparseConfig{}, 1), newRoot(t)
	sizes := func() map[string]int64 {
		share, sizes := r.save(t, partsOf(table...)).Shares[0], map[string]int64{}
		require.NotNil(t, share.Base)
		for _, file := range share.Files {
			sizes[file.Name()] = file.Size()
		}
		return sizes
	}
	table.train(t, 0, firstKeys(1000)...)
	r.save(t, partsOf(table...))

	table.train(t, 1, 1, 2, 2, 5000)
	table.remove(t, 2, 3)
	require.Equal(t, map[string]int64{"rows-00": 2 * (8 + 4*17), "deleted": 2 * 8}, sizes())

	pull(t, table[0], firstKeys(2000)...)
	fetch(t, table[0], 10, 11)
	table[0].Shrink()
	require.Equal(t, map[string]int64{"rows-00": 0}, sizes())
}

func TestChangesAreNotLostToAnotherSaver(t *testing.T) {
	table, first, second := newServers(t, ps.SparseConfig{}, 1), newRoot(t), newRoot(t)
	for i, r := range []*root{first, second, first, first, second} {
		table.train(t, 0, uint64(i))
		requireSameRows(t, scan(t, table...), storedRows(t, r.save(t, partsOf(table...))))
	}
}

func TestTablesThatTakeTurnsUnderOneNameAreSavedWhole(t *testing.T) {
	a, b, r := newServers(t, ps.SparseConfig{}, 1), newServers(t, ps.SparseConfig{}, 1), newRoot(t)
	for i, table := range []servers{a, b, a} {
		table.train(t, 0, uint64(i))
		requireSameRows(t, scan(t, table...), storedRows(t, r.save(t, partsOf(table...))))
	}
}

func TestDeltaOnAnotherTablesSnapshotIsDamage(t *testing.T) {
	a, b, r := newSparse(t, ps.SparseConfig{}), newSparse(t, ps.SparseConfig{}), newRoot(t)
	hidden := new(struct{ checkpoint.Snapshotter }) // the Saver cannot see the swap
	var src *checkpoint.Source
	for _, hidden.Snapshotter = range []checkpoint.Snapshotter{a, b, a} {
		src = r.save(t, partsOf(hidden))
	}
	_, err := ps.OpenStored(src)
	require.ErrorIs(t, err, checkpoint.ErrCorrupt)
}

func TestRestoreIsStaged(t *testing.T) {
	config := ps.SparseConfig{Mode: ps.Sync}
	table := newServers(t, config, 1)
	table.train(t, 0, 1, 2)
	table[0].Step()
	table[0].SetDay(10)
	table.train(t, 1, 3) // held, so not saved
	src := saved(t, table...)

	table[0].Step()
	table[0].SetDay(20)
	live := scan(t, table...)
	staged, err := table[0].Restore(ctx, src)
	require.NoError(t, err)
	requireSameRows(t, live, scan(t, table...))
	staged.Discard()
	requireSameRows(t, live, scan(t, table...))

	table.train(t, 2, 4) // held, so dropped
	restore(t, table[0], src)
	table[0].Step()
	require.ElementsMatch(t, []uint64{1, 2}, keysOf(scan(t, table...)))
	table[0].SetDay(12)
	require.EqualValues(t, 2, fetch(t, table[0], 1)[rowrule.UnseenDays])
}

func withMeta(t *testing.T, src *checkpoint.Source, field string, value any) *checkpoint.Source {
	share, meta := *src.Shares[0], map[string]any{}
	require.NoError(t, json.Unmarshal(share.Meta, &meta))
	meta[field] = value
	var err error
	share.Meta, err = json.Marshal(meta)
	require.NoError(t, err)
	return &checkpoint.Source{Shares: []*checkpoint.Share{&share}}
}

func TestASaveNeedsEachPlaceOnce(t *testing.T) {
	for kind, stateAt := range map[string]func(ps.Place) (checkpoint.Snapshotter, error){
		"dense":  func(p ps.Place) (checkpoint.Snapshotter, error) { return ps.NewDenseTable(ps.DenseConfig{Size: 4}, p) },
		"sparse": func(p ps.Place) (checkpoint.Snapshotter, error) { return ps.NewSparseTable(ps.SparseConfig{}, p) },
		"export": func(p ps.Place) (checkpoint.Snapshotter, error) {
			table, err := ps.NewSparseTable(ps.SparseConfig{}, p)
			require.NoError(t, err)
			return table.Export(ps.BaseExport)
		},
	} {
		for name, places := range map[string][]ps.Place{
			"whole on both ranks": {{}, {}},
			"a share is missing":  {{Servers: 2}},
			"two counts":          {{Servers: 2}, {Server: 1, Servers: 3}},
		} {
			disk := memfs.NewDisk()
			var ranks sync.WaitGroup
			for rank, place := range places {
				state, err := stateAt(place)
				require.NoError(t, err)
				ranks.Go(func() {
					options := checkpoint.Options{Ranks: checkpoint.Ranks{Rank: rank, WorldSize: len(places), Launch: "1"}}
					saver, err := checkpoint.Open(ctx, disk, options)
					if !assert.NoError(t, err) {
						return
					}
					_, err = saver.SaveCheckpoint(ctx, trainstatus.Status{}, checkpoint.Part{Name: "table", State: state})
					assert.ErrorContains(t, errors.Join(err, saver.Close()), "ps.Place", "%s: %s", kind, name)
				})
			}
			ranks.Wait()
		}
	}
}

func TestRestoreRefusesWhatDoesNotFit(t *testing.T) {
	sparse, dense := newSparse(t, ps.SparseConfig{}), newDense(t, ps.DenseConfig{Size: 4})
	pair := saved(t, newServers(t, ps.SparseConfig{}, 2)...)
	good := saved(t, sparse)
	for _, c := range []struct {
		state   checkpoint.Snapshotter
		src     *checkpoint.Source
		message string
	}{
		{sparse, saved(t, newSparse(t, ps.SparseConfig{Dim: 4})), "stored as a sparse table of dim 4"},
		{sparse, saved(t, newSparse(t, ps.SparseConfig{Weight: ps.Rule{Kind: ps.StdAdaGradRule}})), "std_adagrad weight"},
		{sparse, saved(t, newSparse(t, ps.SparseConfig{Mode: ps.Geo})), "stored as a geo table"},
		{sparse, saved(t, dense), "stored as a dense table"},
		{sparse, saved(t, checkpoint.JSON(new(int))), "not as a table"},
		{sparse, &checkpoint.Source{Shares: pair.Shares[1:]}, "one of 2 servers, but 1 saved"},
		{sparse, &checkpoint.Source{Shares: slices.Repeat(pair.Shares[1:], 2)}, "both saved as server 1"},
		{sparse, withMeta(t, good, "version", 2), "has format 2"},
		{sparse, withMeta(t, good, "row_width", 0), "row_width is 0"},
		{sparse, withMeta(t, good, "rows", 1e15), "rows in 0 records"},
		{sparse, withMeta(t, good, "files", 0), "0 files cannot share"},
		{sparse, withMeta(t, good, "records", []int{1}), "each of 64 segments"},
		{sparse, withMeta(t, good, "records", slices.Repeat([]int{1e12}, 64)), "file rows-00 of rank 0 has 0 bytes"},
		{sparse, withMeta(t, good, "deleted", slices.Repeat([]int{1}, 64)), "lists deleted keys"},
		{dense, good, "stored as a sparse table"},
		{dense, saved(t, newDense(t, ps.DenseConfig{Size: 5})), "of size 5"},
		{dense, saved(t, newDense(t, ps.DenseConfig{Size: 4, Optimizer: ps.Adam})), "(adam)"},
	} {
		_, err := c.state.Restore(ctx, c.src)
		require.ErrorIs(t, err, checkpoint.ErrIncompatible)
		require.ErrorContains(t, err, c.message)
	}
	restore(t, newSparse(t, ps.SparseConfig{Mode: ps.Sync, Weight: ps.Rule{LearningRate: 1}}), good)
}

func TestStored(t *testing.T) {
	table, r := newServers(t, ps.SparseConfig{}, 3), newRoot(t)
	table.train(t, 0, firstKeys(100)...)
	r.save(t, partsOf(table...))
	table.train(t, 1, 7)
	table.remove(t, 8)
	stored := openStored(t, r.save(t, partsOf(table...)))
	require.Equal(t, "sparse table of dim 8 (adagrad weight, adagrad embedding), 99 rows, 3 servers, 1 delta", stored.String())
	for key := range uint64(110) {
		found, err := stored.Lookup(ctx, key)
		require.NoError(t, err)
		if key == 8 || key >= 100 {
			require.Nil(t, found)
		} else {
			require.Equal(t, fetch(t, table[ps.ServerOf(key, 3)], key), found)
		}
	}
	require.Equal(t, "dense table of size 4 (sgd), 1 server", openStored(t, saved(t, newDense(t, ps.DenseConfig{Size: 4}))).String())
}
