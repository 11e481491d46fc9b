package convert

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/importer"
)

func TestFolderImportsDespiteItsOtherFiles(t *testing.T) {
	dir := tree{
		"fc.w_0": record(1), "fluid_time_file": "", "__model__": "", "serving_server_conf.prototxt": "feed_var {}", "_SUCCESS": "",
		"plot.png": "\x89PNG\r\n\x1a\n", "model.onnx": "\x08\x07", "args.pkl": "\x80\x02cargparse\nNamespace\n.",
	}.write(t)
	im, err := importer.Read(t.Context(), []string{dir}, importer.Options{})
	require.NoError(t, err)
	require.Equal(t, map[string]string{"model": "1 tensor"}, im.Contents)
	require.Len(t, im.Notes, 7)
}

func TestFileOfAnotherKindIsNamed(t *testing.T) {
	const zip = "PK\x03\x04\x14\x00"
	for name, c := range map[string]struct{ head, what, how string }{
		"w.npz":   {zip + "arr_0.npy", "NumPy .npz", "numpy.load"},
		"w.npy":   {"\x93NUMPY\x01\x00", "NumPy .npy", "numpy.load"},
		"m.keras": {zip + "metadata.json", "Keras", "model.weights"},
		"bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt": {zip + "archive/data.pkl", "DeepSpeed ZeRO", "zero_to_fp32.py"},
		"tf_model.h5":  {"\x89HDF\r\n\x1a\n", "HDF5", "save_file"},
		"m.gguf":       {"GGUF\x03\x00\x00\x00", "GGUF", "gguf_file"},
		"model.tar.gz": {gzipped("model/"), "an archive", "unpack"},
	} {
		dir := tree{name: c.head}.write(t)
		for _, input := range []string{dir, dir + "/" + name} {
			_, err := importer.Read(t.Context(), []string{input}, importer.Options{})
			require.ErrorContains(t, err, c.what, name)
			require.ErrorContains(t, err, c.how, name)
		}
	}
}

func TestFolderOfAnotherKindIsNamed(t *testing.T) {
	for file, want := range map[string]string{
		"100/_CHECKPOINT_METADATA":                               "an Orbax checkpoint; restore it",
		"global_step3/zero_pp_rank_1_mp_rank_00_model_states.pt": "a DeepSpeed ZeRO checkpoint; join it",
		"global_step3/mp_rank_00_model_states.pt":                "a DeepSpeed checkpoint",
	} {
		_, err := importer.Read(t.Context(), []string{tree{file: ""}.write(t)}, importer.Options{})
		require.ErrorContains(t, err, want)
	}
}
