package convert

import (
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/fs/memfs"
	"github.com/ckpt/ckpt/trainstatus"
)

// Slices that are accepted must give each of their values exactly once.
func FuzzSlices(f *testing.F) {
	f.Add("[0, 0]", "[1, 0]", uint8(1), uint8(2), uint8(3), uint8(2))
	f.Add("[0, 3]", "[0, 0]", uint8(2), uint8(1), uint8(2), uint8(3))
	f.Fuzz(func(t *testing.T, firstStart, secondStart string, firstRows, firstColumns, secondRows, secondColumns uint8) {
		var values []float32
		slice := func(start string, rows, columns uint8) string {
			from := len(values)
			for range rows * columns {
				values = append(values, float32(len(values)))
			}
			return dcpSlice(t, start, []int64{int64(rows), int64(columns)}, values[from:]...)
		}
		files := tree{
			rankFile(1): slice(firstStart, firstRows%5, firstColumns%5),
			rankFile(2): slice(secondStart, secondRows%5, secondColumns%5),
		}
		committed := files.commit(t)
		if _, err := PlanExport(t.Context(), committed, ExportOptions{}); err != nil {
			return
		}
		joined := exported(t, committed, ExportOptions{}).floats()["w"]
		require.Equal(t, values, slices.Sorted(slices.Values(joined)))
	})
}

// An index that is accepted must lead only to tensors that are there.
func FuzzIndex(f *testing.F) {
	f.Add(shardIndex)
	f.Add("\ufeff" + `{"metadata": {}, "weight_map": {"a": "./` + firstShard + `"}}`)
	f.Fuzz(func(t *testing.T, index string) {
		committed := tree{
			indexFile:   index,
			firstShard:  tensors{"a": vector(1)}.file(t),
			secondShard: tensors{"b": vector(2)}.file(t),
		}.commit(t)
		if _, err := PlanExport(t.Context(), committed, ExportOptions{}); err == nil {
			require.Subset(t, map[string][]float32{"a": {1}, "b": {2}}, exported(t, committed, ExportOptions{}).floats())
		}
	})
}

// An export of a Python state that has been planned must be written.
func FuzzPythonState(f *testing.F) {
	f.Add(`{"model": {"w": {"$tensor": "a"}, "tied": {"$tensor": "a"}}, "step": 3}`)
	f.Add(`{"model": {"$ordered_dict": [["_orig_mod.w", {"$tensor": "rank-0/b"}]]}, "list": [{"$pickle": ""}]}`)
	f.Fuzz(func(t *testing.T, state string) {
		stored := pythonState(t, state, tensors{"a": vector(1), "rank-0/b": vector(2)})
		c := newRoot(t, checkpoint.Options{}).save(t, trainstatus.Status{}, stored...)
		if export, err := PlanExport(t.Context(), c, ExportOptions{Match: []string{"model*"}}); err == nil {
			require.NoError(t, export.Write(t.Context(), io.Discard))
		}
		if export, err := PlanFolderExport(t.Context(), c, FolderOptions{}); err == nil {
			require.NoError(t, export.Create(t.Context(), memfs.NewDisk(), "out"))
		}
	})
}
