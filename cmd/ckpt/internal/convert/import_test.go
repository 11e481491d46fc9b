package convert

import (
	"io"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/importer"
	"github.com/ckpt/ckpt/internal/safetensors"
	"github.com/ckpt/ckpt/internal/testing/testenv"
	"github.com/ckpt/ckpt/tensor"
)

func TestImportsPublishedModels(t *testing.T) {
	data := testenv.Need(t, "CKPT_TEST_DATA")
	_, c := imported(t, importer.Options{}, filepath.Join(data, "paddle"))
	got := exported(t, c, ExportOptions{})

	shapes := map[string][]int64{}
	for name, value := range got {
		shapes[name] = value.Shape()
	}
	require.Equal(t, map[string][]int64{
		"uci_housing/fc_0.w_0": {13, 1}, "uci_housing/fc_0.b_0": {1},
		"ctr_dnn/fc_0.w_0": {273, 400}, "ctr_dnn/fc_0.b_0": {400}, "ctr_dnn/fc_3.w_0": {400, 2}, "ctr_dnn/fc_3.b_0": {2},
		"custom_gap.0": {6}, "custom_gap.1": {6, 3, 3, 3}, "custom_gap.2": {3},
		"custom_gap.3": {3, 6, 3, 3}, "custom_gap.4": {1}, "custom_gap.5": {96, 1},
		"fc.weight": {13, 1}, "fc.bias": {1},
	}, shapes)
	for name, first := range map[string]float32{
		"uci_housing/fc_0.w_0": -1.2234571, "uci_housing/fc_0.b_0": 22.7382984,
		"ctr_dnn/fc_0.w_0": 0.0785129741, "ctr_dnn/fc_3.w_0": 0.0583634935,
		"custom_gap.1": -0.199708447, "fc.weight": -0.548167229, "fc.bias": -0.00053491682,
	} {
		require.Equal(t, first, got.floats()[name][0], name)
	}

	path := filepath.Join(data, "safetensors", "silero_vad_16k.safetensors")
	file, err := os.ReadFile(path)
	require.NoError(t, err)
	want := decodeFile(t, file)
	require.Len(t, want, 15)
	_, c = imported(t, importer.Options{}, path)
	require.Equal(t, want.floats(), exported(t, c, ExportOptions{}).floats())
}

func TestImportsTensors(t *testing.T) {
	const info = "\x80\x02}(U\x06fc.w_0}U\x06fc.b_0}u."
	combined := record(1) + record(2, 3)
	for name, c := range map[string]struct {
		files tree
		opts  importer.Options
		want  []string // the names of {1} and {2, 3}
	}{
		"separate files": {files: tree{"fc.b_0": record(1), "scope/fc.w_0": record(2, 3), "__model__": "\n\x02", ".DS_Store": "?"},
			want: []string{"fc.b_0", "scope/fc.w_0"}},
		"names by position": {files: tree{"net.pdiparams": combined, "net.pdmodel": "\n"},
			want: []string{"net.0", "net.1"}},
		"names from the info file": {files: tree{"net.pdiparams": combined, "net.pdiparams.info": info},
			want: []string{"fc.b_0", "fc.w_0"}},
		"info file passed over": {files: tree{"net.pdiparams": combined, "net.pdiparams.info": info}, opts: importer.Options{ByPosition: true},
			want: []string{"net.0", "net.1"}},
		"names given": {files: tree{"net.pdiparams": combined, "net.pdiparams.info": info}, opts: importer.Options{Names: []string{"z", "a"}},
			want: []string{"z", "a"}},
		"misnamed safetensors": {files: tree{"weights.pdparams": tensors{"a": vector(1), "b": vector(2, 3)}.file(t)},
			want: []string{"a", "b"}},
		"sharded set": {files: tree{
			"model.safetensors.index.json": `{"metadata": {}, "weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}`,
			"model-1.safetensors":          tensors{"a": vector(1)}.file(t),
			"model-2.safetensors":          tensors{"b": vector(2, 3)}.file(t),
			"config.json":                  "{}",
			"training_args.bin":            "PK\x03\x04",
		}, want: []string{"a", "b"}},
	} {
		t.Run(name, func(t *testing.T) {
			r, _ := imported(t, c.opts, c.files.write(t))
			live := tensors{c.want[0]: vector(0), c.want[1]: vector(0, 0)}
			_, err := r.Load(t.Context(), checkpoint.Newest, live.part(t, "model"))
			require.NoError(t, err)
			require.Equal(t, map[string][]float32{c.want[0]: {1}, c.want[1]: {2, 3}}, live.floats())
		})
	}
}

func TestImportsModelAndOptimizerAsTwoParts(t *testing.T) {
	pickle, err := os.ReadFile("../paddle/testdata/protocol4.pdparams")
	require.NoError(t, err)
	dir := tree{"net.pdparams": string(pickle), "net.pdopt": string(pickle), "day=1/ema.pdparams": string(pickle)}.write(t)
	r, c := imported(t, importer.Options{}, dir+"/net.pdparams", dir+"/net.pdopt", "ema="+dir+"/day=1/ema.pdparams")
	require.Equal(t, []string{"ema", "ema-values", "model", "model-values", "optimizer", "optimizer-values"}, c.Parts())

	var values map[string]any
	live := tensors{"rank0": tensor.New(tensor.F32)}
	optimizer := live.part(t, "optimizer")
	optimizer.State.(*tensor.Scope).AllowExtra = true
	_, err = r.Load(t.Context(), checkpoint.Newest, optimizer, checkpoint.Part{Name: "optimizer-values", State: checkpoint.JSON(&values)})
	require.NoError(t, err)
	require.Equal(t, []float32{2.5}, live.floats()["rank0"])
	require.Equal(t, 0.25, values["LR_Scheduler.last_lr"])
}

func TestImportsNewestPaddleCheckpoint(t *testing.T) {
	dir := tree{
		"__paddle_checkpoint__.9/_paddle_fleet_param__":      record(9),
		"__paddle_checkpoint__.9/exe_train_status":           `{"epoch_no": 3}`,
		"__paddle_checkpoint__.10/_paddle_fleet_param__":     record(10),
		"__paddle_checkpoint__.10/exe_train_status":          `{"epoch_no": 4, "key": "exe_main", "hash_key": null}`,
		"__paddle_checkpoint__.11.tmp/_paddle_fleet_param__": "",
	}.write(t)
	opts := importer.Options{Names: []string{"w"}}
	_, c := imported(t, opts, dir)
	require.EqualValues(t, 5, c.Info.Status.Epoch)
	require.Equal(t, map[string]string{"paddle.epoch_no": "4", "paddle.key": "exe_main"}, c.Info.Status.Labels)
	require.Equal(t, []float32{10}, exported(t, c, ExportOptions{}).floats()["w"])

	_, c = imported(t, opts, dir+"/__paddle_checkpoint__.9/")
	require.Equal(t, []float32{9}, exported(t, c, ExportOptions{}).floats()["w"])
}

func TestRefusesBadInput(t *testing.T) {
	const index = "m.safetensors.index.json"
	one := tensors{"a": vector(1)}.file(t)
	row := "1 0 0 0 1 0 0.5 3\n"
	for want, files := range map[string]tree{
		"found no tensors and no tables":                         {"README.md": "hello"},
		"m.safetensors: invalid safetensors file":                {"m.safetensors": one[:len(one)-1]},
		"m.pdparams: not a pickle":                               {"m.pdparams": ""},
		"m.safetensors: a Git LFS pointer":                       {"m.safetensors": "version https://git-lfs.github.com/spec/v1\n"},
		`m.pdopt: pickle, at offset 2: refusing to load`:         {"m.pdopt": "\x80\x02cos\nsystem\n."},
		"w_0: LoDTensor record 0":                                {"w_0": record(1, 2)[:30]},
		"w_0: the file is empty":                                 {"b_0": record(1), "w_0": ""},
		"holds 1 variables, but m.pdiparams.info names 0":        {"m.pdiparams": record(1), "m.pdiparams.info": "\x80\x02}."},
		`the tensor "a" is also in`:                              {"x.safetensors": one, "y.safetensors": one},
		"its shard gone.safetensors is missing":                  {index: `{"weight_map": {"a": "gone.safetensors"}}`},
		`the tensor "b" is not in`:                               {index: `{"weight_map": {"b": "x.safetensors"}}`, "x.safetensors": one},
		"is outside the index's directory":                       {index: `{"weight_map": {"a": "../x.safetensors"}}`},
		"the checkpoint has no train status":                     {"__paddle_checkpoint__.0/_paddle_fleet_param__": record(1)},
		"shard 1 of the table is missing":                        {"000/part-000-00000": row, "000/part-001-00002": row},
		"shard 0 of the table is there twice":                    {"000/part-000-00000": row, "000/part-000-00000.gz": gzipped(row)},
		"are of different tables":                                {"a/000/part-000-00000": row, "b/000/part-000-00000": row},
		"part-000-00000: line 3: the row has 8 values":           {"000/part-000-00000": row + "2 0 0 0 1 0 0.5 3 1 2 3\n3 0 0 0 1 0 0.5 3 1\n"},
		"line 1: rows: weight of key 1 is NaN":                   {"000/part-000-00000": "1 0 0 0 1 0 nan 3\n"},
		"line 2: the line has 1 values; a dense table wit":       {"000/part-000": "1 2 3\n4\n"},
		"line 2: the row has 6 values, which does not fit a ctr": {"000/part-000-00000": row + "2 0 0 0 1 0 0.5\n"},
		"part-000-00000: line 2: it has no line end":             {"000/part-000-00000": row + row[:len(row)-1]},
		"part-000-00001.gz: the gzip file is empty":              {"000/part-000-00000": row, "000/part-000-00001.gz": ""},
		"part-000 has 1 lines, and so was cut short":             {"000/part-000": "1\n", "000/part-001": "3\n4\n"},
		"the dense table is empty":                               {"000/part-000": "\n"},
	} {
		_, err := importer.Read(t.Context(), []string{files.write(t)}, importer.Options{})
		require.ErrorContains(t, err, want)
	}

	dir := tree{"w": record(1), "model.pt": "PK\x03\x04"}.write(t)
	require.NoError(t, os.Mkdir(dir+"/loop", 0o755))
	require.NoError(t, os.Symlink(".", dir+"/loop/again"))
	for want, input := range map[string]string{
		"no such file":             dir + "/absent",
		"inputs are local files":   "hdfs://namenode/model",
		"damaged or was cut short": dir + "/model.pt",
		"a link leads back":        dir + "/loop",
		"invalid part name":        "my model=" + dir + "/w",
	} {
		_, err := importer.Read(t.Context(), []string{input}, importer.Options{})
		require.ErrorContains(t, err, want)
	}
	_, err := importer.Read(t.Context(), []string{dir + "/w"}, importer.Options{Names: []string{"a", "b"}})
	require.ErrorContains(t, err, "2 names were given")
}

func TestInputThatChangesIsNotCommitted(t *testing.T) {
	path := tree{"w": record(1)}.write(t) + "/w"
	im, err := importer.Read(t.Context(), []string{path}, importer.Options{})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(path, []byte(record(2, 3)), 0o644))

	r := newRoot(t, checkpoint.Options{})
	_, err = r.saver.SaveCheckpoint(t.Context(), im.Status, im.Parts...)
	require.ErrorContains(t, err, "changed while it was being imported")
	infos, err := r.List(t.Context())
	require.NoError(t, err)
	require.Empty(t, infos)
}

func TestImportStreamsLargeTensors(t *testing.T) {
	const size = 64 << 20
	header, err := safetensors.EncodeHeader([]safetensors.Entry{{Name: "w", DType: "U8", Shape: []int64{size}, Size: size}}, 8)
	require.NoError(t, err)
	path := tree{"big.safetensors": string(header)}.write(t) + "/big.safetensors"
	require.NoError(t, os.Truncate(path, int64(len(header))+size))

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	im, err := importer.Read(t.Context(), []string{path}, importer.Options{})
	require.NoError(t, err)
	snapshot, err := im.Parts[0].State.Capture(t.Context(), checkpoint.CaptureRequest{})
	require.NoError(t, err)
	require.NoError(t, snapshot.Files[0].Write(t.Context(), io.Discard))
	runtime.ReadMemStats(&after)
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(size/8))
}

func TestImportsMoreTensorsThanOneFileTakes(t *testing.T) {
	path := tree{"m.pdiparams": strings.Repeat(record(1), 50_000) + record(2)}.write(t)
	_, c := imported(t, importer.Options{}, path)
	require.Len(t, c.Source("model").Shares[0].Files, 2)
	got := exported(t, c, ExportOptions{Match: []string{"m.?0000"}}).floats()
	require.Equal(t, []string{"m.00000", "m.10000", "m.20000", "m.30000", "m.40000", "m.50000"}, slices.Sorted(maps.Keys(got)))
	require.Equal(t, []float32{2}, got["m.50000"])
}

func FuzzImport(f *testing.F) {
	f.Add("m.safetensors.index.json", `{"weight_map": {"a": "m.safetensors.index.json"}}`)
	f.Add("part-000-00000", "1 0 0 0 1 0 0.5 3\n2 0 0 0 1 0 0.5 3 1 2 3\n")
	f.Add("part-000-00000", "1 0 0 1 0 0.5 3 7 2 4 0.1 0.2\n")
	f.Add("part-000", "1 0 2 3 4\n")
	f.Add("w", record(1, 2))
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, name, data string) {
		path := filepath.Join(dir, name)
		if filepath.Dir(path) != dir || os.WriteFile(path, []byte(data), 0o644) != nil {
			return
		}
		defer os.Remove(path)
		// Whatever passes the checks must save.
		if im, err := importer.Read(t.Context(), []string{path}, importer.Options{}); err == nil {
			newRoot(t, checkpoint.Options{}).save(t, im.Status, im.Parts...)
		}
	})
}
