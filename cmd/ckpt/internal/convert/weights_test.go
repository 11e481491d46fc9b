package convert

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"maps"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/importer"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/weights"
	"github.com/ckpt/ckpt/internal/safetensors"
	"github.com/ckpt/ckpt/tensor"
	"github.com/ckpt/ckpt/trainstatus"
)

const (
	firstShard  = "model-00001-of-00002.safetensors"
	secondShard = "model-00002-of-00002.safetensors"
	shardIndex  = `{"weight_map": {"a": "` + firstShard + `", "b": "` + secondShard + `"}}`
)

// fileWith returns a safetensors file of one tensor.
func fileWith(t *testing.T, metadata map[string]string, name string, shape []int64, values ...float32) string {
	entry := safetensors.Entry{Name: name, DType: "F32", Shape: shape, Size: 4 * int64(len(values))}
	header, err := safetensors.Header{Entries: []safetensors.Entry{entry}, Metadata: metadata}.Encode(8)
	require.NoError(t, err)
	file, err := binary.Append(header, le, values)
	require.NoError(t, err)
	return string(file)
}

// dcpSlice returns a rank's file with a slice of "w". start is JSON.
func dcpSlice(t *testing.T, start string, shape []int64, values ...float32) string {
	metadata := map[string]string{"format": "pt", weights.DcpVersionKey: "1.0", weights.DcpOffsetsKey: `{"w": {"saved_offsets": ` + start + `}}`}
	return fileWith(t, metadata, "w", shape, values...)
}

func rankFile(rank int) string {
	return fmt.Sprintf("shard-%05d-model-00001-of-00001.safetensors", rank)
}

func (files tree) commit(t *testing.T) *checkpoint.Checkpoint {
	return newRoot(t, checkpoint.Options{}).save(t, trainstatus.Status{}, files.parts(t, checkpoint.DirPart)...)
}

// requireModel checks what import, export, show and diff make of the files.
func requireModel(t *testing.T, files tree, want tensors) {
	t.Helper()
	_, viaImport := imported(t, importer.Options{}, files.write(t))
	committed := files.commit(t)
	for _, c := range []*checkpoint.Checkpoint{viaImport, committed} {
		require.Equal(t, want.file(t), exported(t, c, ExportOptions{}).file(t))
	}

	listed, _, err := ListTensors(t.Context(), checkpoint.DirPart, committed.Source(checkpoint.DirPart))
	require.NoError(t, err)
	compared, err := openPart(t.Context(), committed, checkpoint.DirPart)
	require.NoError(t, err)
	require.Len(t, listed, len(want))
	require.Len(t, compared.arrays, len(want))
	for _, entry := range listed {
		require.Equal(t, want[entry.Name].Shape(), entry.Shape)
	}
}

// requireRefusal checks that import, export, show and diff all name the cause.
func requireRefusal(t *testing.T, files tree, want string) {
	t.Helper()
	_, err := importer.Read(t.Context(), []string{files.write(t)}, importer.Options{})
	require.ErrorContains(t, err, want, "import")
	c := files.commit(t)
	_, err = PlanExport(t.Context(), c, ExportOptions{})
	require.ErrorContains(t, err, want, "export")
	_, _, err = ListTensors(t.Context(), checkpoint.DirPart, c.Source(checkpoint.DirPart))
	require.ErrorContains(t, err, want, "show")
	_, err = openPart(t.Context(), c, checkpoint.DirPart)
	require.ErrorContains(t, err, want, "diff")
}

func TestIndexDecidesWhichFileSuppliesEachTensor(t *testing.T) {
	a, b := tensors{"a": vector(1)}.file(t), tensors{"b": vector(2)}.file(t)
	want := tensors{"a": vector(1), "b": vector(2)}
	for name, extra := range map[string]tree{
		"stale copy":        {firstShard: tensors{"a": vector(1), "b": vector(99)}.file(t)},
		"unlisted tensor":   {firstShard: tensors{"a": vector(1), "old": vector(99)}.file(t)},
		"second copy":       {"consolidated.safetensors": tensors{"a": vector(98), "b": vector(99)}.file(t)},
		"an earlier save":   {"model-00001-of-00003.safetensors": tensors{"a": vector(99)}.file(t)},
		"unfetched copy":    {"consolidated.safetensors": weights.LfsPointer},
		"a byte order mark": {indexFile: "\ufeff" + shardIndex},
	} {
		t.Run(name, func(t *testing.T) {
			files := tree{indexFile: shardIndex, firstShard: a, secondShard: b}
			maps.Copy(files, extra)
			requireModel(t, files, want)
		})
	}
	for _, index := range []string{"model.safetensors.index.fp16.json", "model.fp16.safetensors.index.json", "diffusion_pytorch_model.safetensors.index.json"} {
		requireModel(t, tree{index: shardIndex, firstShard: a, secondShard: b, "stray.safetensors": a}, want)
	}
	requireModel(t, tree{firstShard: a, secondShard: b}, want)
	requireModel(t, tree{"m-00000-of-00002.safetensors": a, "m-00001-of-00002.safetensors": b}, want)
}

func TestUnlistedFileIsReportedAndCanBeNamed(t *testing.T) {
	files := tree{
		indexFile: shardIndex, firstShard: tensors{"a": vector(1)}.file(t), secondShard: tensors{"b": vector(2)}.file(t),
		"adapter.safetensors": tensors{"c": vector(3)}.file(t),
	}
	dir, c := files.write(t), files.commit(t)
	im, err := importer.Read(t.Context(), []string{dir}, importer.Options{})
	require.NoError(t, err)
	require.Contains(t, fmt.Sprint(im.Notes), "adapter.safetensors, which")
	export, err := PlanExport(t.Context(), c, ExportOptions{})
	require.NoError(t, err)
	require.Contains(t, fmt.Sprint(export.Notes), "adapter.safetensors, which")

	require.Equal(t, map[string][]float32{"c": {3}}, exported(t, c, ExportOptions{Match: []string{"files/adapter.safetensors/*"}}).floats())
	_, c = imported(t, importer.Options{}, dir, dir+"/adapter.safetensors")
	require.Len(t, exported(t, c, ExportOptions{}), 3)
}

func TestMissingShardIsNamed(t *testing.T) {
	a := tensors{"a": vector(1)}.file(t)
	requireRefusal(t, tree{indexFile: shardIndex, firstShard: a}, secondShard+" is missing")
	requireRefusal(t, tree{"model.safetensors.index.fp16.json": shardIndex, secondShard: a}, firstShard+" is missing")
	requireRefusal(t, tree{firstShard: a}, secondShard+" is missing")
	requireRefusal(t, tree{"unet/m.fp16-00002-of-00002.safetensors": a}, "m.fp16-00001-of-00002.safetensors is missing")
	requireRefusal(t, tree{indexFile: shardIndex, firstShard: a, secondShard: a}, `"b" is not in `+secondShard)
}

func TestShardsMayComeFromDifferentRanks(t *testing.T) {
	c := saveRanks(t,
		tree{indexFile: shardIndex, firstShard: tensors{"a": vector(1)}.file(t)}.parts(t, checkpoint.DirPart),
		tree{indexFile: shardIndex, secondShard: tensors{"b": vector(2)}.file(t)}.parts(t, checkpoint.DirPart))
	require.Equal(t, map[string][]float32{"a": {1}, "b": {2}}, exported(t, c, ExportOptions{}).floats())
}

func TestDCPSlicesAreJoined(t *testing.T) {
	want := tensors{"w": tensor.Of([]float32{1, 2, 3, 4, 5, 6}, 2, 3)}
	for name, slices := range map[string][]string{
		"rows":            {dcpSlice(t, "[0, 0]", []int64{1, 3}, 1, 2, 3), dcpSlice(t, "[1, 0]", []int64{1, 3}, 4, 5, 6)},
		"columns":         {dcpSlice(t, "[0, 2]", []int64{2, 1}, 3, 6), dcpSlice(t, "[0, 0]", []int64{2, 2}, 1, 2, 4, 5)},
		"an empty slice":  {dcpSlice(t, "[0, 0]", []int64{2, 3}, 1, 2, 3, 4, 5, 6), dcpSlice(t, "[2, 0]", []int64{0, 3})},
		"both dimensions": {dcpSlice(t, "[0, 0]", []int64{2, 1}, 1, 4), dcpSlice(t, "[0, 1]", []int64{1, 2}, 2, 3), dcpSlice(t, "[1, 1]", []int64{1, 2}, 5, 6)},
	} {
		t.Run(name, func(t *testing.T) {
			files := tree{}
			var ranks []parts
			for i, slice := range slices {
				files[rankFile(i+1)] = slice
				ranks = append(ranks, tree{rankFile(i + 1): slice}.parts(t, checkpoint.DirPart))
			}
			requireModel(t, files, want)
			c := saveRanks(t, ranks...)
			require.Equal(t, want.file(t), exported(t, c, ExportOptions{}).file(t))
			require.Equal(t, map[string]string{"format": "pt"}, exportedMetadata(t, c))
		})
	}
}

func TestDCPSlicesBesideTheirJoinedCopy(t *testing.T) {
	files := tree{
		indexFile: `{"weight_map": {"w": "joined.safetensors"}}`, "joined.safetensors": tensors{"w": vector(1, 2)}.file(t),
		"sharded/" + rankFile(1): dcpSlice(t, "[0]", []int64{1}, 1), "sharded/" + rankFile(2): dcpSlice(t, "[1]", []int64{1}, 2),
	}
	requireModel(t, files, tensors{"w": vector(1, 2)})
	oneRank := ExportOptions{Match: []string{"files/sharded/" + rankFile(1) + "/*"}}
	require.Equal(t, map[string][]float32{"w": {1, 2}}, exported(t, files.commit(t), oneRank).floats())
}

func TestDCPSlicesThatDoNotFitAreRefused(t *testing.T) {
	slice := func(start string) string { return dcpSlice(t, start, []int64{2}, 1, 2) }
	requireRefusal(t, tree{rankFile(2): slice("[2]")}, "a rank's file is missing")
	requireRefusal(t, tree{rankFile(1): slice("[0]"), rankFile(3): slice("[4]")}, "a rank's file is missing")
	requireRefusal(t, tree{"shard-00001-" + firstShard: slice("[0]")}, secondShard+" is missing")

	for want, second := range map[string]string{"overlaps": "[1]", "does not place": "[-2]", weights.DcpOffsetsKey: "oops"} {
		_, err := importer.Read(t.Context(), []string{tree{rankFile(1): slice("[0]"), rankFile(2): slice(second)}.write(t)}, importer.Options{})
		require.ErrorContains(t, err, want)
	}
	dir := tree{rankFile(1): slice("[0]"), rankFile(2): slice("[2]")}.write(t)
	_, err := importer.Read(t.Context(), []string{dir + "/" + rankFile(1)}, importer.Options{})
	require.ErrorContains(t, err, rankFile(2)+" were not named")
}

func exportedMetadata(t *testing.T, c *checkpoint.Checkpoint) map[string]string {
	export, err := PlanExport(t.Context(), c, ExportOptions{})
	require.NoError(t, err)
	var out bytes.Buffer
	require.NoError(t, export.Write(t.Context(), &out))
	header, err := safetensors.Read(&out, export.Size)
	require.NoError(t, err)
	return header.Metadata
}

func TestMetadataSurvivesARoundTrip(t *testing.T) {
	files := tree{
		firstShard:  fileWith(t, map[string]string{"format": "mlx", "head": "a", "note": "one"}, "a", nil, 1),
		secondShard: fileWith(t, map[string]string{"format": "mlx", "note": "\"two\"\n"}, "b", nil, 2),
	}
	_, viaImport := imported(t, importer.Options{}, files.write(t))
	for prefix, c := range map[string]*checkpoint.Checkpoint{"": viaImport, "files/": files.commit(t)} {
		want := map[string]string{"format": "mlx", "head": "a", prefix + firstShard + "/note": "one", prefix + secondShard + "/note": "\"two\"\n"}
		require.Equal(t, want, exportedMetadata(t, c))
	}
}
