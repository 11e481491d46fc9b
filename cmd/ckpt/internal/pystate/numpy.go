package pystate

import (
	"encoding/base64"
	"encoding/json"
	"math"
	"strconv"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/numbers"
)

// NumPyNames gives NumPy's name for each safetensors dtype that it has.
var NumPyNames = map[string]string{
	"BOOL": "bool", "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
	"U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
	"F16": "float16", "F32": "float32", "F64": "float64", "C64": "complex64",
}

// numpyScalar turns a dtype and its bytes into a number, where that loses nothing.
func numpyScalar(pair []any) any {
	if len(pair) != 2 {
		return pair
	}
	text, _ := pair[1].(string)
	data, _ := base64.StdEncoding.DecodeString(text)
	for dtype, name := range NumPyNames {
		t := numbers.Types[dtype]
		if pair[0] != name || len(data) != t.Size {
			continue
		}
		switch x := t.Decode(data); {
		case math.IsNaN(x) || math.IsInf(x, 0):
			return strconv.FormatFloat(x, 'g', -1, 64)
		case dtype[0] == 'F':
			return json.Number(strconv.FormatFloat(x, 'g', -1, 8*max(4, t.Size)))
		case math.Abs(x) < 1<<53:
			return int64(x)
		}
	}
	return pair
}
