package torchfile

import (
	"slices"
	"strings"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/pickle"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
	"github.com/ckpt/ckpt/internal/safetensors"
)

// A dtype is an element type of PyTorch.
type dtype struct {
	name    string
	storage string // the start of its storage's class, if it has one of its own
	// stored is its name in safetensors, or that of its parts if it has several.
	stored string
	parts  int64
}

var dtypes = []dtype{
	{"bool", "Bool", "BOOL", 0},
	{"uint8", "Byte", "U8", 0}, {"uint16", "", "U16", 0}, {"uint32", "", "U32", 0}, {"uint64", "", "U64", 0},
	{"int8", "Char", "I8", 0}, {"int16", "Short", "I16", 0}, {"int32", "Int", "I32", 0}, {"int64", "Long", "I64", 0},
	{"float16", "Half", "F16", 0}, {"bfloat16", "BFloat16", "BF16", 0}, {"float32", "Float", "F32", 0}, {"float64", "Double", "F64", 0},
	{"complex32", "", "F16", 2}, {"complex64", "ComplexFloat", "C64", 0}, {"complex128", "ComplexDouble", "F64", 2},
	{"float8_e4m3fn", "", "F8_E4M3", 0}, {"float8_e4m3fnuz", "", "F8_E4M3FNUZ", 0}, {"float8_e8m0fnu", "", "F8_E8M0", 0},
	{"float8_e5m2", "", "F8_E5M2", 0}, {"float8_e5m2fnuz", "", "F8_E5M2FNUZ", 0}, {"float4_e2m1fn_x2", "", "U8", 1},
	// Quantized tensors are not read, but their sizes locate the storages that follow.
	{"qint8", "QInt8", "U8", 1}, {"quint8", "QUInt8", "U8", 1}, {"qint32", "QInt32", "U8", 4},
	{"quint4x2", "QUInt4x2", "U8", 1}, {"quint2x4", "QUInt2x4", "U8", 1},
}

func (d dtype) size() int64 { return safetensors.Bits(d.stored) / 8 * max(1, d.parts) }

func findDType(fits func(dtype) bool) (dtype, bool) {
	if i := slices.IndexFunc(dtypes, fits); i >= 0 {
		return dtypes[i], true
	}
	return dtype{}, false
}

// dtypeNamed takes a value such as torch.float32.
func dtypeNamed(value any) (dtype, bool) {
	global, _ := value.(pickle.Global)
	name, isTorch := strings.CutPrefix(string(global), "torch.")
	return findDType(func(d dtype) bool { return isTorch && d.name == name })
}

// dtypeOfStorage takes a class such as torch.FloatStorage.
func dtypeOfStorage(value any) (dtype, bool) {
	class, _ := value.(pickle.Global)
	name := strings.TrimSuffix(string(class[strings.LastIndex(string(class), ".")+1:]), "Storage")
	if strings.HasSuffix(name, "Untyped") {
		name = "Byte"
	}
	return findDType(func(d dtype) bool { return name != "" && d.storage == name })
}

// newTensor returns a tensor without data.
func (d dtype) newTensor(shape []int64) (t *pystate.Tensor, err error) {
	t = &pystate.Tensor{Entry: safetensors.Entry{DType: d.stored, Shape: shape}}
	if d.parts > 0 {
		t.Packed, t.Shape = d.name, append(slices.Clip(shape), d.parts)
	}
	t.Size, err = safetensors.SizeOf(t.DType, t.Shape)
	return t, err
}
