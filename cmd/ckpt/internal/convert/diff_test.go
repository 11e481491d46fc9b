package convert

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/internal/tableformat"
	"github.com/ckpt/ckpt/ps"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

var nan, inf = float32(math.NaN()), float32(math.Inf(1))

func requireJSON(t *testing.T, want string, value any) {
	t.Helper()
	got, err := json.Marshal(value)
	require.NoError(t, err)
	require.JSONEq(t, want, string(got))
}

func compare(t *testing.T, from, to *checkpoint.Checkpoint) *Diff {
	t.Helper()
	d, err := Compare(t.Context(), from, to)
	require.NoError(t, err)
	return d
}

func TestDiffOfTensors(t *testing.T) {
	long := slices.Repeat([]float32{1}, 40000) // its norm is 200
	before := tensors{
		"same": vector(1, nan), "moved": vector(3, 4), "broken": vector(1, 2, nan), "gone": vector(1),
		"reshaped": vector(1), "halved": vector(1, 2), "long": vector(long...), "from zero": vector(0),
	}
	r := newRoot(t, checkpoint.Options{})
	a := r.save(t, trainstatus.Status{Step: 1, Metrics: trainstatus.Metrics{"auc": math.NaN(), "loss": 2}}, before.part(t, "m"))
	long[39999] = 3
	after := tensors{
		"same": vector(1, nan), "moved": vector(3, 6.5), "broken": vector(nan, inf, nan), "new": vector(nan),
		"reshaped": vector(1, 2), "halved": tensor.Of([]tensor.BFloat16{0x3f80, 0x4000}, 2), "long": vector(long...), "from zero": vector(1),
	}
	b := r.save(t, trainstatus.Status{Step: 2, Metrics: trainstatus.Metrics{"auc": math.NaN()}}, after.part(t, "m"))

	d := compare(t, a, b)
	require.Equal(t, []Change{{"metrics.loss", Removed, "2", ""}, {"step", Changed, "1", "2"}}, d.Status)
	require.Equal(t, 1, d.SameTensors)
	requireJSON(t, `[
		{"name": "m/broken", "change": "changed", "before": "F32 [3]", "after": "F32 [3]",
		 "drift": {"values": 3, "changed": 2, "largest": 0, "relative": 0, "new_nans": 1, "new_infs": 1}},
		{"name": "m/from zero", "change": "changed", "before": "F32 [1]", "after": "F32 [1]",
		 "drift": {"values": 1, "changed": 1, "largest": 1, "new_nans": 0, "new_infs": 0}},
		{"name": "m/gone", "change": "removed", "before": "F32 [1]"},
		{"name": "m/halved", "change": "changed", "before": "F32 [2]", "after": "BF16 [2]",
		 "drift": {"values": 2, "changed": 0, "largest": 0, "relative": 0, "new_nans": 0, "new_infs": 0}},
		{"name": "m/long", "change": "changed", "before": "F32 [40000]", "after": "F32 [40000]",
		 "drift": {"values": 40000, "changed": 1, "largest": 2, "relative": 0.01, "new_nans": 0, "new_infs": 0}},
		{"name": "m/moved", "change": "changed", "before": "F32 [2]", "after": "F32 [2]",
		 "drift": {"values": 2, "changed": 1, "largest": 2.5, "relative": 0.5, "new_nans": 0, "new_infs": 0}},
		{"name": "m/new", "change": "added", "after": "F32 [1]",
		 "drift": {"values": 0, "changed": 0, "largest": 0, "new_nans": 1, "new_infs": 0}},
		{"name": "m/reshaped", "change": "changed", "before": "F32 [1]", "after": "F32 [2]",
		 "drift": {"values": 0, "changed": 0, "largest": 0, "new_nans": 0, "new_infs": 0}}
	]`, d.Tensors)
	require.True(t, compare(t, b, b).Empty())
}

func TestDiffOfDirectories(t *testing.T) {
	commit := func(options checkpoint.Options, files tree) *checkpoint.Checkpoint {
		return newRoot(t, options).save(t, trainstatus.Status{}, checkpoint.Part{Name: "files", State: checkpoint.Dir{Path: files.write(t)}})
	}
	a := commit(checkpoint.Options{}, tree{
		"same": "x", "edited": "one", "gone": "", "fake.safetensors": "?",
		"1.safetensors": tensors{"w": vector(1), "b": vector(1)}.file(t),
	})
	b := commit(checkpoint.Options{Compress: true}, tree{
		"same": "x", "edited": "two", "fake.safetensors": "?",
		"2.safetensors": tensors{"w": vector(2), "b": vector(1)}.file(t),
	})
	d := compare(t, a, b)
	var changes []string
	for _, change := range d.Files {
		changes = append(changes, string(change.Kind)+" "+change.Name)
	}
	require.Equal(t, []string{"removed files/1.safetensors", "added files/2.safetensors", "changed files/edited", "removed files/gone"}, changes)
	require.Equal(t, []int{2, 1, 1}, []int{d.SameFiles, d.SameTensors, len(d.Tensors)})
	require.Equal(t, "files/w", d.Tensors[0].Name)
}

func TestDiffOfTables(t *testing.T) {
	// The same rows as saveFromTwoRanks, but from 5 to 79, and with two of them changed.
	table := newTable(t, ps.Place{})
	for key := range uint64(75) {
		require.NoError(t, table.Set([]uint64{key + 5}, []float32{float32(key + 5), float32((key + 5) / 50)}))
	}
	require.NoError(t, table.Set([]uint64{10, 20}, []float32{10, 0.5, 20, -4}))
	other := newRoot(t, checkpoint.Options{}).save(t, trainstatus.Status{}, checkpoint.Part{Name: "users", State: table})

	ranked := saveFromTwoRanks(t)
	d := compare(t, ranked, other)
	require.Equal(t, []Change{{"dense", Removed, tableformat.DenseKind, ""}, {"model", Removed, tensor.Kind, ""}}, d.Parts)
	c := d.Tables[0]
	require.Equal(t, []int64{10, 5, 2, 63}, []int64{c.AddedRows, c.RemovedRows, c.ChangedRows, c.SameRows})
	require.Equal(t, 4.0, c.Drift.Largest)
	require.EqualValues(t, 20, *c.LargestKey)

	d = compare(t, ranked, ranked)
	require.True(t, d.Empty())
	require.Equal(t, []int{1, 2}, []int{d.SameTables, d.SameTensors})
}

func TestDiffReportsDamageNotChange(t *testing.T) {
	table := newTable(t, ps.Place{})
	require.NoError(t, table.Set([]uint64{1}, []float32{1, 2}))
	for _, part := range []checkpoint.Part{{Name: "p", State: table}, tensors{"w": vector(1)}.part(t, "p")} {
		r := openRoot(t, fs.Local(t.TempDir()), checkpoint.Options{})
		good, bad := r.save(t, trainstatus.Status{}, part), r.save(t, trainstatus.Status{}, part)
		require.NoError(t, os.RemoveAll(bad.Info.Path+"/p"))
		_, err := Compare(t.Context(), good, bad)
		require.ErrorIs(t, err, checkpoint.ErrCorrupt)
		_, err = Compare(t.Context(), bad, good)
		require.ErrorIs(t, err, checkpoint.ErrCorrupt)
	}
}

func TestDiffNamesAValueOnceUnlessRanksDisagree(t *testing.T) {
	state := func(rate float64, position int) parts {
		return pythonState(t, fmt.Sprintf(`{"lr": %v, "data": {"$dict": [[0, %d]]}}`, rate, position), nil)
	}
	diff, err := Compare(t.Context(), saveRanks(t, state(0.5, 1), state(0.5, 1)), saveRanks(t, state(0.25, 1), state(0.25, 2)))
	require.NoError(t, err)
	require.Equal(t, []Change{{"lr", Changed, "0.5", "0.25"}, {"rank-1/data.0", Changed, "1", "2"}}, diff.Values)
}
