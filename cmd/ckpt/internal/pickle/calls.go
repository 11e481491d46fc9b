package pickle

import (
	"io"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
)

const (
	numpyArray       Global = "numpy.ndarray"
	numpyDType       Global = "numpy.dtype"
	numpyReconstruct Global = "numpy.core.multiarray._reconstruct"
	numpyScalar      Global = "numpy.core.multiarray.scalar"
	numpyFromBuffer  Global = "numpy.core.numeric._frombuffer"
	codecsEncode     Global = "_codecs.encode"
	orderedDict      Global = "collections.OrderedDict"
	builtinBytes     Global = "builtins.bytes"
	builtinTuple     Global = "builtins.tuple"
)

// arities has the names that a Reader knows, and the number of arguments each is pickled with.
var arities = map[Global]int{
	numpyArray:       -1, // named but never called
	numpyDType:       3,
	numpyReconstruct: 3,
	numpyScalar:      2,
	numpyFromBuffer:  4,
	codecsEncode:     2,
	orderedDict:      0,
	builtinBytes:     0,
	builtinTuple:     1,
}

// Protocol 2 uses the module names of Python 2. NumPy 2 and Python 3.13 renamed others.
var renamedModules = map[string]string{
	"__builtin__":            "builtins",
	"copy_reg":               "copyreg",
	"numpy._core.multiarray": "numpy.core.multiarray",
	"numpy._core.numeric":    "numpy.core.numeric",
	"pathlib._local":         "pathlib",
}

func (r *Reader) global(module, name string) Global {
	if renamed, ok := renamedModules[module]; ok {
		module = renamed
	}
	global := Global(module + "." + name)
	if _, isKnown := arities[global]; !isKnown && r.opts.Allows != nil && !r.opts.Allows(global) {
		r.Failf("refusing to load %.100q: %w", global, ErrForeignObject)
	}
	return global
}

// classOf names what is called, which may itself be the result of a call.
func classOf(callee any) Global {
	switch callee := callee.(type) {
	case Global:
		return callee
	case *Object:
		return "result of a call"
	case *Persistent: // old files keep a module's source beside its class
		if id, _ := callee.ID.(Tuple); len(id) > 1 {
			name, _ := id[1].(Global)
			return name
		}
	}
	return "nameless object"
}

// call gives the result of a call, without running any Python.
func (r *Reader) call(callee any, args Tuple) any {
	function := classOf(callee)
	if function == orderedDict && len(args) == 1 {
		return r.dictOfPairs(args[0])
	}
	if arity, isKnown := arities[function]; !isKnown || len(args) != arity {
		return &Object{Class: function, Args: args}
	}
	switch function {
	case numpyDType:
		if _, isCode := args[0].(Text); isCode {
			return newDType(r.String(args[0]))
		}
		return newDType(string(classOf(args[0])))
	case numpyReconstruct:
		return &Array{Type: DType{Problem: "it has no data"}}
	case numpyScalar:
		scalar := r.newArray(Tuple{}, args[0], args[1], false)
		scalar.IsScalar = true
		return scalar
	case numpyFromBuffer:
		return r.newArray(args[2], args[1], args[0], r.String(args[3]) == "F")
	case codecsEncode:
		return r.encodeLatin1(As[Text](r, args[0]), r.String(args[1]))
	case orderedDict:
		return &Dict{IsOrdered: true}
	case builtinBytes:
		return Bytes{}
	default:
		return As[Tuple](r, args[0])
	}
}

// dictOfPairs makes an OrderedDict as Python 2 pickles it.
func (r *Reader) dictOfPairs(pairs any) *Dict {
	dict := &Dict{IsOrdered: true}
	list := As[*List](r, pairs)
	for i := 0; r.Err == nil && i < len(list.Items); i++ {
		r.Spend(32)
		if pair := As[*List](r, list.Items[i]); pair != nil && len(pair.Items) == 2 {
			dict.Items = append(dict.Items, pair.Items...)
		} else {
			r.Failf("a dictionary key lacks its value")
		}
	}
	return dict
}

// encodeLatin1 gives the bytes that protocol 2 spells as a string.
func (r *Reader) encodeLatin1(text Text, encoding string) Bytes {
	if encoding != "latin1" {
		r.Failf("refusing to encode text as %.20q", encoding)
	}
	if _, ok := r.encoded[text]; !ok && r.Err == nil {
		size, err := io.Copy(io.Discard, infile.Latin1Bytes(io.NewSectionReader(r.File, text.Offset, text.Stored)))
		if err != nil {
			r.Failf("array data is damaged: %w", err)
		}
		r.encoded[text] = Bytes{Offset: text.Offset, Stored: text.Stored, Size: size}
	}
	return r.encoded[text]
}

// setState stands in for an object's __setstate__ method.
func (r *Reader) setState(object, state any) {
	fields, _ := state.(Tuple)
	switch object := object.(type) {
	case *DType:
		r.setDTypeState(object, fields)
	case *Array:
		if len(fields) > 5 { // a subclass with more to it, such as a masked array
			object.Type.Problem = "it is of a subclass"
		} else {
			r.setArrayState(object, fields)
		}
	case *Dict:
		object.Attributes = state
	case *Object:
		object.State = state
	default:
		r.Failf("cannot set the state of %s", Describe(object))
	}
}
