package migrate_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/rowrule"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/ps/client"
	"github.com/ckpt/ckpt/ps/disk"
	"github.com/ckpt/ckpt/ps/migrate"
	"github.com/ckpt/ckpt/ps/server"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

type (
	sparseTables = map[string]ps.SparseConfig
	denseTables  = map[string]ps.DenseConfig
)

var (
	users = ps.SparseConfig{Dim: 2, DeleteAfterUnseenDays: new(1), Embedding: ps.Rule{Kind: ps.AdamRule}}
	layer = ps.DenseConfig{Size: 5, Optimizer: ps.Adam}
)

// trainOn has that many servers save three steps, the last two as deltas with deletions.
func trainOn(t *testing.T, servers int) fs.FS {
	root := memfs.NewBucket()
	synctest.Test(t, func(t *testing.T) {
		var ranks sync.WaitGroup
		for rank := range servers {
			ranks.Go(func() { assert.NoError(t, trainShare(t.Context(), root, ps.Place{Server: rank, Servers: servers})) })
		}
		ranks.Wait()
	})
	c, err := checkpoint.Store{FS: root}.Inspect(t.Context(), checkpoint.Newest)
	require.NoError(t, err)
	require.NotNil(t, c.Source("users").Shares[0].Base.Base)
	return root
}

func trainShare(ctx context.Context, root fs.FS, place ps.Place) error {
	sparse, sparseErr := ps.NewSparseTable(users, place)
	dense, denseErr := ps.NewDenseTable(layer, place)
	saver, err := checkpoint.Open(ctx, root, checkpoint.Options{Deltas: true, Ranks: checkpoint.Ranks{Rank: place.Server, WorldSize: place.Servers, Launch: "first"}})
	err = errors.Join(sparseErr, denseErr, err)
	for step := uint64(1); step <= 3 && err == nil; step++ {
		for key := 50 * step; key < 50*step+120; key++ {
			if ps.ServerOf(key, place.Servers) == place.Server {
				err = errors.Join(err, sparse.Push(0, []uint64{key, key}, slices.Repeat([]float32{1, 1, 0, 0.5, float32(key % 7), -1}, 2)))
			}
		}
		sparse.SetDay(int(step))
		sparse.Shrink()
		_, saveErr := saver.SaveCheckpoint(ctx, trainstatus.Status{Step: int64(step)}, checkpoint.Part{Name: "users", State: sparse}, checkpoint.Part{Name: "layer", State: dense})
		err = errors.Join(err, saveErr, dense.Push(0, slices.Repeat([]float32{1}, dense.Len())))
	}
	return err
}

func rowsOf(t *testing.T, root fs.FS, name string, config ps.SparseConfig) map[uint64][]float32 {
	table, err := ps.NewSparseTable(config, ps.Place{})
	require.NoError(t, err)
	_, err = checkpoint.Store{FS: root}.Load(t.Context(), checkpoint.Newest, checkpoint.Part{Name: name, State: table})
	require.NoError(t, err)
	rows := map[uint64][]float32{}
	require.NoError(t, table.Scan(func(key uint64, row []float32) error {
		rows[key] = slices.Clone(row)
		return nil
	}))
	return rows
}

func stateOf(t *testing.T, root fs.FS, config ps.DenseConfig) []float32 {
	table, err := ps.NewDenseTable(config, ps.Place{})
	require.NoError(t, err)
	_, err = checkpoint.Store{FS: root}.Load(t.Context(), checkpoint.Newest, checkpoint.Part{Name: "layer", State: table})
	require.NoError(t, err)
	return table.State()
}

func run(t *testing.T, root fs.FS, options migrate.Options) (actions []string) {
	t.Helper()
	result, err := migrate.Run(t.Context(), root, options)
	require.NoError(t, err)
	for _, step := range result.Steps {
		actions = append(actions, fmt.Sprint(step.Action, " ", step.Part))
	}
	return actions
}

func TestAddingATableKeepsTheOthersBitForBit(t *testing.T) {
	for _, servers := range []int{1, 3} {
		root := trainOn(t, servers)
		rows, state := rowsOf(t, root, "users", users), stateOf(t, root, layer)
		require.NotContains(t, rows, uint64(50))
		require.Equal(t, []string{"add items", "keep layer", "keep users"}, run(t, root, migrate.Options{Sparse: sparseTables{"users": users, "items": {}}}))
		require.Equal(t, rows, rowsOf(t, root, "users", users))
		require.Equal(t, state, stateOf(t, root, layer))
		require.Empty(t, rowsOf(t, root, "items", ps.SparseConfig{}))

		c, err := checkpoint.Store{FS: root}.Inspect(t.Context(), checkpoint.Newest)
		require.NoError(t, err)
		require.EqualValues(t, 3, c.Info.Status.Step)
		require.Contains(t, string(c.Source("users").Shares[0].Meta), `"day": 3`)
		for server := range 5 {
			table, err := ps.NewSparseTable(users, ps.Place{Server: server, Servers: 5})
			require.NoError(t, err)
			_, err = checkpoint.Store{FS: root}.Load(t.Context(), checkpoint.Newest, checkpoint.Part{Name: "users", State: table})
			require.NoError(t, err)
			require.NoError(t, table.Scan(func(key uint64, _ []float32) error {
				delete(rows, key)
				return nil
			}))
		}
		require.Empty(t, rows, "rows are in the wrong segments")
	}
}

func TestAMigrationLeavesTheServersFolderAlone(t *testing.T) {
	folder := filepath.Join(t.TempDir(), "scratch")
	run(t, trainOn(t, 1), migrate.Options{Sparse: sparseTables{"users": users, "items": {Memory: 1 << 20, Disk: disk.Folder(folder)}}})
	require.NoDirExists(t, folder)
}

func TestSparseRowsKeepWhatStillFits(t *testing.T) {
	// After the first 7 floats come the embedding, the weight's state, and Adam's m, v and powers.
	pick := func(row []float32, at ...int) (picked []float32) {
		for _, i := range at {
			picked = append(picked, row[i])
		}
		return picked
	}
	adam := ps.Rule{Kind: ps.AdamRule}
	for name, test := range map[string]struct {
		config             ps.SparseConfig
		from, to, restarts []int
	}{
		"wider":        {ps.SparseConfig{Dim: 3, Embedding: adam}, []int{4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, []int{4, 6, 7, 8, 10, 11, 12, 14, 15, 17, 18}, []int{13, 16}},
		"narrower":     {ps.SparseConfig{Dim: 1, Embedding: adam}, []int{4, 6, 7, 9, 10, 12, 14, 15}, []int{4, 6, 7, 8, 9, 10, 11, 12}, nil},
		"another rule": {ps.SparseConfig{Dim: 2}, []int{4, 6, 7, 8, 9}, []int{4, 6, 7, 8, 9}, []int{10}},
		"geo":          {ps.SparseConfig{Dim: 3, Mode: ps.Geo}, []int{7, 8}, []int{0, 1}, []int{2}},
	} {
		t.Run(name, func(t *testing.T) {
			root := trainOn(t, 2)
			before := rowsOf(t, root, "users", users)
			require.Contains(t, run(t, root, migrate.Options{Sparse: sparseTables{"users": test.config}}), "change users")
			after := rowsOf(t, root, "users", test.config)
			require.Len(t, after, len(before))
			for key, old := range before {
				require.Equal(t, pick(old, test.from...), pick(after[key], test.to...))
				for _, value := range pick(after[key], test.restarts...) {
					require.Zero(t, value)
				}
				if test.config.Mode != ps.Geo {
					require.EqualValues(t, test.config.Dim, after[key][rowrule.Dim])
				}
			}
		})
	}
}

func TestDenseTableKeepsWhatStillFits(t *testing.T) {
	old := stateOf(t, trainOn(t, 2), layer)
	w, m, v := old[:5], old[5:10], old[10:]
	require.NotZero(t, m[0])
	for config, want := range map[ps.DenseConfig][]float32{
		{Size: 6, Optimizer: ps.Adam, Initializer: "fill_constant&7"}: slices.Concat(w, []float32{7}, m, []float32{0}, v, []float32{0}),
		{Size: 2, Optimizer: ps.Adam}:                                 slices.Concat(w[:2], m[:2], v[:2]),
		{Size: 5, Optimizer: ps.AdamD2Sum}:                            slices.Concat(w, make([]float32, 15)),
	} {
		root := trainOn(t, 2)
		run(t, root, migrate.Options{Dense: denseTables{"layer": config}})
		require.Equal(t, want, stateOf(t, root, config))
	}
}

func TestNothingIsWrittenWithoutNeedOrAfterARefusal(t *testing.T) {
	root := fstest.Intercept(trainOn(t, 1), func(_ context.Context, call fstest.Call) error {
		assert.Contains(t, []string{"Open", "Stat", "List"}, call.Op)
		return nil
	})
	same := sparseTables{"users": users}
	run(t, root, migrate.Options{Sparse: same})
	run(t, root, migrate.Options{Sparse: sparseTables{"items": {}}, DryRun: true})
	for refusal, options := range map[string]migrate.Options{
		"nothing of that name":       {Sparse: same, Drop: []string{"user"}},
		"which is configured":        {Sparse: same, Drop: []string{"users"}},
		"which is not configured":    {Sparse: same, Reset: []string{"layer"}},
		"between dense and sparse":   {Sparse: sparseTables{"layer": {}}},
		"has checkpoints of its own": {Sparse: same, From: trainOn(t, 1)},
		"dim is -1":                  {Sparse: sparseTables{"users": {Dim: -1}}},
	} {
		_, err := migrate.Run(t.Context(), root, options)
		require.ErrorContains(t, err, refusal)
	}
}

func TestDamageStopsAMigration(t *testing.T) {
	root := trainOn(t, 1)
	require.NoError(t, root.Remove(t.Context(), "ckpt-00000002/users/rows-00"))
	_, err := migrate.Run(t.Context(), root, migrate.Options{Sparse: sparseTables{"items": {}}})
	require.ErrorIs(t, err, checkpoint.ErrCorrupt)
}

func TestWarmStart(t *testing.T) {
	from, root := trainOn(t, 2), memfs.NewDisk()
	run(t, root, migrate.Options{Sparse: sparseTables{"users": users}, Dense: denseTables{"layer": layer}, Reset: []string{"layer"}, From: from})
	require.Equal(t, rowsOf(t, from, "users", users), rowsOf(t, root, "users", users))
	require.Equal(t, make([]float32, 15), stateOf(t, root, layer))
	require.Zero(t, serveAndSave(t, root, sparseTables{"users": users}))
}

func TestTensorsFillADenseTable(t *testing.T) {
	root, scope := memfs.NewDisk(), new(tensor.Scope)
	saver, err := checkpoint.Open(t.Context(), root, checkpoint.Options{})
	require.NoError(t, errors.Join(err, scope.Add("fc.w_0", tensor.Of([]float32{1, 2, 3, 4}, 2, 2)), scope.Add("fc.b_0", tensor.Of([]float32{5}, 1))))
	_, err = saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "layer", State: scope})
	require.NoError(t, err)

	options := migrate.Options{Dense: denseTables{"layer": layer}}
	_, err = migrate.Run(t.Context(), root, options)
	require.ErrorContains(t, err, "layer=fc.b_0,fc.w_0")
	options.Fill = map[string][]string{"layer": {"fc.w_0"}}
	_, err = migrate.Run(t.Context(), root, options)
	require.ErrorContains(t, err, "4 values")
	options.Fill["layer"] = []string{"fc.w_0", "layer/fc.b_0"}
	run(t, root, options)
	require.Equal(t, []float32{1, 2, 3, 4, 5}, stateOf(t, root, layer)[:5])
}

// serveAndSave runs a job with keep-last 1 for two saves, and returns the step that it resumed.
func serveAndSave(t *testing.T, root fs.FS, tables sparseTables) int64 {
	s, err := server.Open(t.Context(), root, server.Options{Sparse: tables, Checkpoints: checkpoint.Options{Keep: checkpoint.Policy{Last: 1}}})
	require.NoError(t, err)
	c, err := client.InProcess(t.Context(), s, client.Options{})
	require.NoError(t, err)
	last, err := c.Load(t.Context())
	for range 2 {
		require.NoError(t, err)
		_, err = c.Save(t.Context(), last.Status)
	}
	require.NoError(t, errors.Join(err, c.Close(), s.Close()))
	return last.Status.Step
}

func TestTableThatIsLeftOutStaysUntilItIsDropped(t *testing.T) {
	root, items, both := trainOn(t, 1), sparseTables{"items": {}}, sparseTables{"items": {}, "users": users}
	rows := rowsOf(t, root, "users", users)
	count := func() int {
		infos, err := checkpoint.Store{FS: root}.List(t.Context())
		require.NoError(t, err)
		return len(infos)
	}
	_, err := server.Open(t.Context(), root, server.Options{Sparse: items})
	require.ErrorContains(t, err, "ckpt migrate")
	run(t, root, migrate.Options{Sparse: items})
	require.EqualValues(t, 3, serveAndSave(t, root, items))
	serveAndSave(t, root, items)
	require.Equal(t, 2, count())

	require.Contains(t, run(t, root, migrate.Options{Sparse: both}), "add users")
	require.Equal(t, rows, rowsOf(t, root, "users", users))
	serveAndSave(t, root, both)
	require.Equal(t, 2, count(), "the layer is still kept")

	run(t, root, migrate.Options{Sparse: both, Drop: []string{"layer"}})
	serveAndSave(t, root, both)
	require.Equal(t, 1, count())
}

// leaveOutUsers returns a root whose job has gone on without them, and their rows.
func leaveOutUsers(t *testing.T) (fs.FS, map[uint64][]float32) {
	root := trainOn(t, 1)
	rows := rowsOf(t, root, "users", users)
	run(t, root, migrate.Options{Sparse: sparseTables{"items": {}}})
	serveAndSave(t, root, sparseTables{"items": {}})
	return root, rows
}

func TestRollbackOfATablesReturnKeepsItsLastCopy(t *testing.T) {
	root, rows := leaveOutUsers(t)
	result, err := migrate.Run(t.Context(), root, migrate.Options{Sparse: sparseTables{"items": {}, "users": {Dim: 1}}})
	require.NoError(t, err)
	_, err = checkpoint.Store{FS: root}.Rollback(t.Context(), result.Source.Number, checkpoint.RollbackOptions{})
	require.NoError(t, err)
	serveAndSave(t, root, sparseTables{"items": {}})

	run(t, root, migrate.Options{Sparse: sparseTables{"items": {}, "users": users}})
	require.True(t, maps.EqualFunc(rows, rowsOf(t, root, "users", users), slices.Equal))
}

func TestWarmStartFindsTheLastCopyOfATable(t *testing.T) {
	from, rows := leaveOutUsers(t)
	root := memfs.NewDisk()
	run(t, root, migrate.Options{Sparse: sparseTables{"users": users}, From: from})
	require.True(t, maps.EqualFunc(rows, rowsOf(t, root, "users", users), slices.Equal))

	var records []trainstatus.Status
	_, err := checkpoint.Store{FS: root}.Load(t.Context(), checkpoint.Newest, checkpoint.Part{Name: "trainer-statuses", State: checkpoint.JSON(&records)})
	require.NoError(t, err)
	require.Zero(t, records[0].Step)
}

func TestDroppingATableLeavesAPinThatWasSetByHand(t *testing.T) {
	root, items := trainOn(t, 1), sparseTables{"items": {}}
	store := checkpoint.Store{FS: root}
	run(t, root, migrate.Options{Sparse: items})
	require.NoError(t, store.Pin(t.Context(), 4))
	serveAndSave(t, root, items)
	run(t, root, migrate.Options{Sparse: items, Drop: []string{"users", "layer"}})
	c, err := store.Inspect(t.Context(), 4)
	require.NoError(t, err)
	require.True(t, c.Info.Pinned)
}

func TestADayThatHasEndedStaysEnded(t *testing.T) {
	root, day := memfs.NewDisk(), time.Date(2026, 12, 31, 0, 0, 0, 0, time.UTC)
	table, err := ps.NewSparseTable(users, ps.Place{})
	require.NoError(t, err)
	_, _, err = table.EndDay(day)
	require.NoError(t, err)
	saver, err := checkpoint.Open(t.Context(), root, checkpoint.Options{})
	require.NoError(t, err)
	_, err = saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, checkpoint.Part{Name: "users", State: table})
	require.NoError(t, err)

	run(t, root, migrate.Options{Sparse: sparseTables{"users": users, "items": {}}})
	_, err = checkpoint.Store{FS: root}.Load(t.Context(), checkpoint.Newest, checkpoint.Part{Name: "users", State: table})
	require.NoError(t, err)
	_, ended, err := table.EndDay(day)
	require.NoError(t, err)
	require.False(t, ended)
}
