package convert

import (
	"net/http"
	"regexp"
	"strings"
)

const (
	fromTorch = "convert it with safetensors.torch.save_file(torch.load(PATH, weights_only=True), OUT)"
	fromKeras = "load the model, and pass its weights by name to safetensors.numpy.save_file"
)

// foreignWeights are the formats that import knows and does not read. The first whose
// name and contents fit is taken. An empty pattern fits anything.
var foreignWeights = []struct {
	name       *regexp.Regexp
	start, has string
	what, how  string
}{
	{name: ending(`distcp`), what: "a file of PyTorch's distributed checkpoint", how: "join its folder with python -m torch.distributed.checkpoint.format_utils dcp_to_torch, and then " + fromTorch},
	{start: "PK\x03\x04", has: ".npy", what: "a NumPy .npz archive", how: "convert it with safetensors.numpy.save_file(dict(numpy.load(PATH)), OUT)"},
	{start: "PK\x03\x04", name: ending(`keras`), what: "a Keras model", how: fromKeras},
	{start: "PK\x03\x04", has: "/data.pkl", what: "a zip archive, as torch.save writes", how: fromTorch},
	{start: "PK\x03\x04", name: ending(`pt|pth|bin|ckpt`), what: "a zip archive, as torch.save writes", how: fromTorch},
	{start: "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19", what: "a pickle, as torch.save wrote before PyTorch 1.6", how: fromTorch},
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
