package convert

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/importer"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

// saveFromTwoRanks saves a sharded tensor and both kinds of table, then a delta in
// which keys from 50 on are new or changed. Row k is {k, 0}, or {k, 1} if it is so.
func saveFromTwoRanks(t *testing.T) *checkpoint.Checkpoint {
	store := checkpoint.Store{FS: memfs.NewDisk()}
	var ranks errgroup.Group
	for rank := range 2 {
		place, scope := ps.Place{Server: rank, Servers: 2}, new(tensor.Scope)
		column := tensor.Of([]float32{float32(rank), float32(rank + 2)}, 2, 1)
		require.NoError(t, scope.AddShard("w", column, tensor.Shard{Whole: []int64{2, 2}, Offset: []int64{0, int64(rank)}}))
		dense, err := ps.NewDenseTable(ps.DenseConfig{Size: 3, Initializer: ps.Constant(7)}, place)
		require.NoError(t, err)
		users := newTable(t, place)
		parts := []checkpoint.Part{{Name: "model", State: scope}, {Name: "dense", State: dense}, {Name: "users", State: users}}

		ranks.Go(func() error {
			options := checkpoint.Options{Deltas: true, Compress: true, Ranks: checkpoint.Ranks{Rank: rank, WorldSize: 2, Launch: "test"}}
			saver, err := checkpoint.Open(t.Context(), store.FS, options)
			for round := uint64(0); round < 2 && err == nil; round++ {
				for key := 50 * round; key < 60+10*round && err == nil; key++ {
					if ps.ServerOf(key, 2) == rank {
						err = users.Set([]uint64{key}, []float32{float32(key), float32(round)})
					}
				}
				if err == nil {
					_, err = saver.SaveCheckpoint(t.Context(), trainstatus.Status{}, parts...)
				}
			}
			return err
		})
	}
	require.NoError(t, ranks.Wait())
	c, err := store.Inspect(t.Context(), checkpoint.Newest)
	require.NoError(t, err)
	require.NotNil(t, c.Source("users").Shares[0].Base, "the second save is not a delta")
	return c
}

func TestExportMergesRanksAndDeltas(t *testing.T) {
	got := exported(t, saveFromTwoRanks(t), ExportOptions{})
	require.Len(t, got, 4)
	require.Equal(t, []float32{0, 1, 2, 3}, tensor.Values[float32](got["w"]))
	require.Equal(t, []float32{7, 7, 7}, tensor.Values[float32](got["dense.w"]))
	require.Equal(t, []int64{70, 2}, got["users.rows"].Shape())
	keys, rows := tensor.Values[uint64](got["users.keys"]), tensor.Values[float32](got["users.rows"])
	for i, key := range keys {
		require.Equal(t, []float32{float32(key), float32(key / 50)}, rows[2*i:2*i+2])
	}
	require.Len(t, slices.Compact(slices.Sorted(slices.Values(keys))), 70)
}

func TestLookup(t *testing.T) {
	c := saveFromTwoRanks(t)
	columns, rows, err := Lookup(t.Context(), c, "", []uint64{3, 55, 70})
	require.NoError(t, err)
	require.Len(t, columns, 2)
	require.Equal(t, [][]float32{{3, 0}, {55, 1}, nil}, rows)

	_, _, err = Lookup(t.Context(), c, "dense", nil)
	require.ErrorContains(t, err, "not a sparse table")
}

func TestExportSelectsAndNames(t *testing.T) {
	dir := tree{
		"unet/model.safetensors": tensors{"w": vector(1), "only[0]": vector(2)}.file(t),
		"vae/model.safetensors":  tensors{"w": vector(3)}.file(t),
		"notes.safetensors":      "not really",
	}.write(t)
	c := newRoot(t, checkpoint.Options{}).save(t, trainstatus.Status{},
		checkpoint.Part{Name: "files", State: checkpoint.Dir{Path: dir}},
		tensors{"w": vector(4), "b": vector(5)}.part(t, "model"),
		tensors{"w": vector(6)}.part(t, "ema"))

	type floats = map[string][]float32
	for _, test := range []struct {
		opts ExportOptions
		want floats
	}{
		{ExportOptions{Parts: []string{"model"}}, floats{"w": {4}, "b": {5}}},
		{ExportOptions{Parts: []string{"model", "ema"}, Exclude: []string{"b"}}, floats{"model/w": {4}, "ema/w": {6}}},
		{ExportOptions{Match: []string{"files/vae/*", "only[?]"}, Exclude: []string{"*/notes.*"}}, floats{"w": {3}, "only[0]": {2}}},
		{ExportOptions{Match: []string{"files/w"}, Exclude: []string{"*/notes.*"}},
			floats{"files/unet/model.safetensors/w": {1}, "files/vae/model.safetensors/w": {3}}},
	} {
		require.Equal(t, test.want, exported(t, c, test.opts).floats())
	}
	for want, opts := range map[string]ExportOptions{
		`notes.safetensors: invalid safetensors`: {},
		`has no part "other"`:                    {Parts: []string{"other"}},
		`no tensor matches "x*"`:                 {Parts: []string{"model"}, Match: []string{"w", "x*"}},
		"every tensor is excluded":               {Exclude: []string{"*"}},
	} {
		_, err := PlanExport(t.Context(), c, opts)
		require.ErrorContains(t, err, want)
	}
}

func TestFailedExportLeavesTheOldFile(t *testing.T) {
	rootDir, out := t.TempDir(), tree{"out.safetensors": "old"}.write(t)
	c := openRoot(t, fs.Local(rootDir), checkpoint.Options{}).save(t, trainstatus.Status{}, tensors{"w": vector(1)}.part(t, "model"))
	export, err := PlanExport(t.Context(), c, ExportOptions{})
	require.NoError(t, err)
	require.ErrorIs(t, export.Create(t.Context(), fs.Local(out), "out.safetensors"), fs.ErrExist)

	stored, err := filepath.Glob(rootDir + "/*/model/*")
	require.NoError(t, err)
	data, err := os.ReadFile(stored[0])
	require.NoError(t, err)
	data[len(data)-1]++
	require.NoError(t, os.Remove(stored[0]))
	require.NoError(t, os.WriteFile(stored[0], data, 0o644))
	require.ErrorIs(t, export.Replace(t.Context(), fs.Local(out), "out.safetensors"), checkpoint.ErrCorrupt)

	left, err := os.ReadDir(out)
	require.NoError(t, err)
	require.Len(t, left, 1)
	data, err = os.ReadFile(out + "/out.safetensors")
	require.NoError(t, err)
	require.Equal(t, "old", string(data))
}

func TestPythonReadsTheExport(t *testing.T) {
	python, data := testenv.Need(t, "CKPT_TEST_PYTHON"), testenv.Need(t, "CKPT_TEST_DATA")
	table := tree{"000/part-000-00000": "18446744073709551615 0 0 0 1 0 0.5 3 0.1 0.2 4\n"}.write(t)
	_, c := imported(t, importer.Options{}, "../paddle/testdata/protocol2.pdparams", data+"/paddle", data+"/safetensors", table)
	export, err := PlanExport(t.Context(), c, ExportOptions{})
	require.NoError(t, err)
	out := t.TempDir()
	require.NoError(t, export.Create(t.Context(), fs.Local(out), "out.safetensors"))

	printed, err := exec.Command(python, "testdata/print_tensors.py", out+"/out.safetensors").Output()
	require.NoError(t, err)
	ours := exported(t, c, ExportOptions{})
	var want strings.Builder
	for _, name := range slices.Sorted(maps.Keys(ours)) {
		shape := strings.ReplaceAll(fmt.Sprint(ours[name].Shape()), " ", ", ")
		fmt.Fprintf(&want, "%s %s %s %x\n", name, ours[name].DType(), shape, ours[name].Bytes())
	}
	require.Contains(t, want.String(), "table-000.keys U64 [1] ffffffffffffffff\n")
	require.True(t, want.String() == string(printed), "Python sees other tensors")
}

func TestPatternsSelectByThePathsOfAPythonState(t *testing.T) {
	// The state names a layer twice, and the rank has a buffer of its own.
	c := saveRanks(t, pythonState(t, `{
		"encoder": {"w": {"$tensor": "encoder.w"}},
		"model": {
			"encoder.w": {"$tensor": "encoder.w"}, "mean": {"$tensor": "rank-00000/model.mean"},
			"in": {"$tensor": "model.in"}, "out": {"$tensor": "model.in"}
		}}`, tensors{"encoder.w": vector(1), "rank-00000/model.mean": vector(2), "model.in": vector(3)}))
	model := map[string][]float32{"model.encoder.w": {1}, "rank-00000/model.mean": {2}, "model.in": {3}}
	for _, test := range []struct {
		options ExportOptions
		want    map[string][]float32
	}{
		{ExportOptions{}, map[string][]float32{"encoder.w": {1}, "rank-00000/model.mean": {2}, "model.in": {3}}},
		{ExportOptions{Match: []string{"model.*"}}, model},
		{ExportOptions{Exclude: []string{"encoder.*"}}, model},
		{ExportOptions{Match: []string{"model.out"}}, map[string][]float32{"model.out": {3}}},
		{ExportOptions{Match: []string{"model.*"}, Exclude: []string{"rank-*", "*.w"}}, map[string][]float32{"model.in": {3}}},
	} {
		require.Equal(t, test.want, exported(t, c, test.options).floats(), "%+v", test.options)
	}
	export, err := PlanExport(t.Context(), c, ExportOptions{Match: []string{"model.*"}})
	require.NoError(t, err)
	require.Equal(t, []string{"model.in is written once, and is also model.out"}, export.Notes)
}
