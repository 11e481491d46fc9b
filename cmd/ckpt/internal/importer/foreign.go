package importer

import (
	"net/http"
	"regexp"
	"slices"
	"strings"
)

const (
	fromKeras = "load it in Python, and pass model.weights by path to safetensors.numpy.save_file, as docs/guides/convert.md shows"
	fromOrbax = "restore it in Python, and pass its flattened arrays to safetensors.numpy.save_file, as docs/guides/convert.md shows"
	fromZeRO  = "join it with the zero_to_fp32.py that DeepSpeed saved beside it, as in python FOLDER/zero_to_fp32.py FOLDER OUT, and import OUT"
)

var zeroPartName = regexp.MustCompile(`zero_pp_rank_\d+_?mp_rank_\d+_\w+_states\.pt$`)

// foreignFolders are known by the name of a file within.
var foreignFolders = []struct {
	file *regexp.Regexp
	what string
}{
	{regexp.MustCompile(`^(_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt)$`), "an Orbax checkpoint; " + fromOrbax},
	{zeroPartName, "a DeepSpeed ZeRO checkpoint; " + fromZeRO},
	{regexp.MustCompile(`^mp_rank_\d+_model_states\.pt$`), "a DeepSpeed checkpoint; if its only mp_rank file is mp_rank_00_model_states.pt, import that, which has the weights under the key module"},
}

// describeForeignFolder says what a folder with those files is and what to do with it, or nothing.
func describeForeignFolder(names []string) string {
	for _, f := range foreignFolders {
		if slices.ContainsFunc(names, f.file.MatchString) {
			return f.what
		}
	}
	return ""
}

// foreignWeights are the formats that import knows and does not read. The first whose
// name and contents fit is taken. An empty pattern fits anything.
var foreignWeights = []struct {
	name       *regexp.Regexp
	start, has string
	what, how  string
}{
	{name: ending(`distcp`), what: "a file of PyTorch's distributed checkpoint", how: "import its folder"},
	{name: zeroPartName, what: "one rank's part of a DeepSpeed ZeRO checkpoint", how: fromZeRO},
	{start: "PK\x03\x04", has: ".npy", what: "a NumPy .npz archive", how: "convert it with safetensors.numpy.save_file(dict(numpy.load(PATH)), OUT)"},
	{start: "PK\x03\x04", name: ending(`keras`), what: "a Keras model", how: fromKeras},
	{name: ending(`pt|pth`), has: "ustar", what: "a tar archive, as torch.save wrote before PyTorch 0.2", how: "load it and save it again with PyTorch"},
	{start: "\x93NUMPY", what: "a NumPy .npy array", how: "convert it with safetensors.numpy.save_file({NAME: numpy.load(PATH)}, OUT)"},
	{start: "\x89HDF", what: "an HDF5 file, as Keras writes", how: fromKeras},
	{start: "GGUF", what: "a GGUF model", how: "open it with from_pretrained(FOLDER, gguf_file=NAME) of Transformers, and call save_pretrained"},
	{name: ending(`onnx|onnx[._]data`), what: "an ONNX model", how: "pass onnx.numpy_helper.to_array of each graph.initializer to safetensors.numpy.save_file"},
	{name: ending(`msgpack`), what: "a MessagePack file, as Flax writes", how: "read it with flax.serialization.msgpack_restore, and pass the flattened arrays to safetensors.flax.save_file"},
	{name: ending(`data-\d{5}-of-\d{5}`), what: "a TensorFlow checkpoint", how: "read it with tf.train.load_checkpoint, and pass the arrays to safetensors.numpy.save_file"},
	{name: ending(`tflite|pb|nb|engine|mlmodel`), what: "a model compiled for inference", how: "import the weights that it was made from"},
	{name: ending(`zip|tar|tgz|tar\.\w+`), what: "an archive", how: "unpack it first"},
}

func ending(extensions string) *regexp.Regexp { return regexp.MustCompile(`\.(` + extensions + `)$`) }

// describeForeign says what a file is and what to do with it, or nothing if that is not
// known. name is in lower case.
func describeForeign(name string, head []byte) string {
	for _, f := range foreignWeights {
		if (f.name == nil || f.name.MatchString(name)) && strings.HasPrefix(string(head), f.start) && strings.Contains(string(head), f.has) {
			return f.what + "; " + f.how + ". ckpt commit stores any file as it is"
		}
	}
	// The looser signatures, such as those of icons and fonts, would fit a LoDTensor.
	switch kind := http.DetectContentType(head); kind {
	case "image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf", "application/zip":
		return "not a file of weights, but " + kind
	}
	return ""
}
