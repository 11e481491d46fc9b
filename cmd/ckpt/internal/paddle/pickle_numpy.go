package paddle

import (
	"errors"
	"io"
	"strings"
)

// ErrForeignObject is matched by the error for a pickle of some program's own objects.
var ErrForeignObject = errors.New("only NumPy arrays and plain data are read")

// The only globals a pickle may name.
const (
	numpyArray       pyGlobal = "numpy.ndarray"
	numpyDType       pyGlobal = "numpy.dtype"
	numpyReconstruct pyGlobal = "numpy.core.multiarray._reconstruct"
	numpyScalar      pyGlobal = "numpy.core.multiarray.scalar"
	codecsEncode     pyGlobal = "_codecs.encode"
	orderedDict      pyGlobal = "collections.OrderedDict"
	builtinBytes     pyGlobal = "builtins.bytes"
	builtinTuple     pyGlobal = "builtins.tuple"
	builtinEval      pyGlobal = "builtins.eval"
)

// arities gives the number of arguments each global is pickled with.
var arities = map[pyGlobal]int{
	numpyArray:       -1, // named but never called
	numpyDType:       3,
	numpyReconstruct: 3,
	numpyScalar:      2,
	codecsEncode:     2,
	orderedDict:      0,
	builtinBytes:     0,
	builtinTuple:     1,
	builtinEval:      2,
}

// numpyElements maps NumPy's type codes.
var numpyElements = map[string]element{
	"b1": {dtype: "BOOL", size: 1},
	"i1": {dtype: "I8", size: 1},
	"i2": {dtype: "I16", size: 2},
	"i4": {dtype: "I32", size: 4},
	"i8": {dtype: "I64", size: 8},
	"u1": {dtype: "U8", size: 1},
	// NumPy has no bfloat16, and Paddle no uint16: it saves the one as the other.
	"u2":  {dtype: "BF16", size: 2},
	"u4":  {dtype: "U32", size: 4},
	"u8":  {dtype: "U64", size: 8},
	"f2":  {dtype: "F16", size: 2},
	"f4":  {dtype: "F32", size: 4},
	"f8":  {dtype: "F64", size: 8},
	"c8":  {dtype: "C64", size: 8},
	"c16": complex128Pair,
}

type pyDType struct{ element }

// A pyArray is a NumPy array or scalar. It has no pieces until it is built.
type pyArray struct {
	Tensor
	element element
}

func (u *unpickler) global(module, name string) pyGlobal {
	// Protocol 2 uses the module names of Python 2, and NumPy 2 renamed its core.
	switch module {
	case "__builtin__":
		module = "builtins"
	case "numpy._core.multiarray":
		module = "numpy.core.multiarray"
	}
	global := pyGlobal(module + "." + name)
	if _, ok := arities[global]; !ok {
		u.failf("refusing to load %.100q: %w", global, ErrForeignObject)
	}
	return global
}

// call gives the result of calling a global, without running any Python.
func (u *unpickler) call(function pyGlobal, args pyTuple) any {
	if u.err != nil {
		return nil
	}
	if len(args) != arities[function] {
		u.failf("refusing to call %s with %d arguments", function, len(args))
		return nil
	}
	switch function {
	case numpyDType:
		code := u.text(args[0])
		e, ok := numpyElements[code]
		if !ok {
			u.failf("unsupported NumPy dtype %.20q: only numbers and booleans are read", code)
		}
		return &pyDType{e}
	case numpyReconstruct:
		return &pyArray{}
	case numpyScalar:
		scalar := &pyArray{}
		u.buildArray(scalar, pyTuple{}, args[0], args[1])
		return scalar
	case codecsEncode:
		return u.encodeLatin1(as[pyText](u, args[0]), u.text(args[1]))
	case orderedDict:
		return &pyDict{}
	case builtinBytes:
		return pyBytes{}
	case builtinTuple:
		return as[pyTuple](u, args[0])
	default:
		return u.unwrapEval(u.text(args[0]), as[*pyDict](u, args[1]))
	}
}

// unwrapEval recognizes eval("data", {"data": array}), the one expression that
// Paddle pickles.
func (u *unpickler) unwrapEval(expression string, scope *pyDict) any {
	if expression != "data" || scope == nil || len(scope.items) != 2 || u.text(scope.items[0]) != "data" {
		u.failf("refusing to evaluate %.100q", expression)
		return nil
	}
	return scope.items[1]
}

// encodeLatin1 gives the bytes that protocol 2 spells as a string.
func (u *unpickler) encodeLatin1(text pyText, encoding string) pyBytes {
	if encoding != "latin1" {
		u.failf("refusing to encode text as %.20q", encoding)
	}
	if _, ok := u.encoded[text]; !ok && u.err == nil {
		size, err := io.Copy(io.Discard, latin1Bytes(io.NewSectionReader(u.file, text.offset, text.stored)))
		if err != nil {
			u.failf("array data is damaged: %w", err)
		}
		u.encoded[text] = pyBytes{offset: text.offset, stored: text.stored, size: size}
	}
	return u.encoded[text]
}

// setState stands in for an object's __setstate__ method.
func (u *unpickler) setState(object, state any) {
	fields, _ := state.(pyTuple)
	switch object := object.(type) {
	case *pyDType:
		// The fields start with a version and the byte order.
		if len(fields) < 2 || strings.Trim(u.text(fields[1]), "<|") != "" {
			u.failf("only little-endian arrays are read")
		}
	case *pyArray:
		// The fields are a version, the shape, the dtype, the order and the data.
		if len(fields) != 5 {
			u.failf("an array has %d fields instead of 5", len(fields))
			return
		}
		u.buildArray(object, fields[1], fields[2], fields[4])
		if as[bool](u, fields[3]) && object.Size() > 0 {
			object.columnMajor = u.shape(fields[1])
		}
	case *pyDict:
		// The attributes of an OrderedDict hold no state of the model.
	default:
		u.failf("cannot set the state of %s", describe(object))
	}
}

func (u *unpickler) buildArray(array *pyArray, shape, dtype, data any) {
	if text, ok := data.(pyText); ok {
		data = pyBytes(text) // written by Python 2
	}
	dims, typed, stored := u.shape(shape), as[*pyDType](u, dtype), as[pyBytes](u, data)
	if u.err == nil {
		*array = pyArray{Tensor: u.tensorOf(typed.element, dims, []span{span(stored)}), element: typed.element}
	}
}

// tensorOf fails u unless the pieces are as long as the shape needs.
func (u *unpickler) tensorOf(e element, shape []int64, pieces []span) Tensor {
	t, size, err := newTensor(e, shape)
	u.fail(err)
	t.pieces = pieces
	if t.Size() != size {
		u.failf("an array of shape %v needs %d bytes and has %d", shape, size, t.Size())
	}
	return t
}

func (u *unpickler) shape(value any) []int64 {
	dims := as[pyTuple](u, value)
	if len(dims) > maxDimensions {
		u.failf("an array has %d dimensions; the limit is %d", len(dims), maxDimensions)
		return nil
	}
	// A shape can be reused, so each use counts against the limit on memory.
	u.spendText(8 * int64(len(dims)))
	var shape []int64
	for _, dim := range dims {
		shape = append(shape, as[int64](u, dim))
	}
	return shape
}
