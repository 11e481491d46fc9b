package pickle

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
)

// numpyElements maps NumPy's type codes.
var numpyElements = map[string]infile.Element{
	"b1":  {DType: "BOOL", Size: 1},
	"i1":  {DType: "I8", Size: 1},
	"i2":  {DType: "I16", Size: 2},
	"i4":  {DType: "I32", Size: 4},
	"i8":  {DType: "I64", Size: 8},
	"u1":  {DType: "U8", Size: 1},
	"u2":  {DType: "U16", Size: 2},
	"u4":  {DType: "U32", Size: 4},
	"u8":  {DType: "U64", Size: 8},
	"f2":  {DType: "F16", Size: 2},
	"f4":  {DType: "F32", Size: 4},
	"f8":  {DType: "F64", Size: 8},
	"c8":  {DType: "C64", Size: 8},
	"c16": infile.Complex128,
}

// A DType is a NumPy element type.
type DType struct {
	infile.Element
	// Problem, if set, says why arrays of it are not read.
	Problem string
}

// An Array is a NumPy array or scalar.
type Array struct {
	infile.Tensor
	Type     DType
	IsScalar bool
}

func newDType(code string) *DType {
	element, ok := numpyElements[code]
	if !ok {
		return &DType{Problem: fmt.Sprintf("unsupported NumPy dtype %.20q: only numbers and booleans are read", code)}
	}
	return &DType{Element: element}
}

// setDTypeState takes fields that start with a version and the byte order.
func (r *Reader) setDTypeState(dtype *DType, fields Tuple) {
	if len(fields) < 2 || strings.Trim(r.String(fields[1]), "<|") != "" {
		dtype.Problem = cmp.Or(dtype.Problem, "only little-endian arrays are read")
	}
}

// setArrayState takes a version, the shape, the dtype, the order and the data.
func (r *Reader) setArrayState(array *Array, fields Tuple) {
	if len(fields) != 5 {
		r.Failf("an array has %d fields instead of 5", len(fields))
		return
	}
	*array = *r.newArray(fields[1], fields[2], fields[4], As[bool](r, fields[3]))
}

func (r *Reader) newArray(shape, dtype, data any, isColumnMajor bool) *Array {
	typed, ok := dtype.(*DType)
	if !ok {
		return &Array{Type: DType{Problem: "its dtype is " + Describe(dtype)}}
	}
	array := &Array{Type: *typed}
	if array.Type.Problem != "" {
		return array
	}
	if object, ok := data.(*Object); ok && len(object.Args) == 1 {
		data = object.Args[0] // a bytearray, in protocol 5
	}
	if text, ok := data.(Text); ok {
		data = Bytes(text) // written by Python 2
	}
	dims := r.Shape(shape)
	array.Tensor = r.TensorOf(array.Type.Element, dims, []infile.Span{infile.Span(As[Bytes](r, data))})
	if isColumnMajor && array.Size() > 0 {
		array.ColumnMajor = dims
	}
	return array
}

// TensorOf fails r unless the pieces are as long as the shape needs.
func (r *Reader) TensorOf(e infile.Element, shape []int64, pieces []infile.Span) infile.Tensor {
	t, size, err := infile.NewTensor(e, shape)
	r.Fail(err)
	t.Pieces = pieces
	if t.Size() != size {
		r.Failf("an array of shape %v needs %d bytes and has %d", shape, size, t.Size())
	}
	return t
}

// Shape reads a tuple of integers, one for each dimension.
func (r *Reader) Shape(value any) []int64 {
	dims := As[Tuple](r, value)
	if len(dims) > infile.MaxDimensions {
		r.Failf("an array has %d dimensions; the limit is %d", len(dims), infile.MaxDimensions)
		return nil
	}
	// A shape can be reused, so each use counts against the limit on memory.
	r.Spend(8 * int64(len(dims)))
	var shape []int64
	for _, dim := range dims {
		shape = append(shape, As[int64](r, dim))
	}
	return shape
}
