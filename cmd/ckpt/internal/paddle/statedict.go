package paddle

import (
	"fmt"
	"io"
	"maps"
	"math"
	"math/big"
	"slices"
	"strconv"
	"unicode/utf8"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pickle"
)

const (
	maxNesting = 32
	// maxSharing bounds how many times larger than a pickle its tensors are. Only
	// tied weights, which are pickled once, make them larger at all.
	maxSharing = 16

	// splitArraysKey indexes the arrays that were too large for protocols 2 and 3.
	splitArraysKey = "UnpackBigParamInfor@@"
)

// builtinEval is the one name that Paddle pickles beside NumPy's. See unwrapEval.
const builtinEval pickle.Global = "builtins.eval"

var limits = pickle.Options{
	Instructions: 4_000_000, String: 64 << 10, Text: 64 << 20,
	Allows: func(name pickle.Global) bool { return name == builtinEval },
}

type unpickler struct{ *pickle.Reader }

func newUnpickler(file io.ReaderAt, size int64) *unpickler {
	return &unpickler{pickle.NewReader(infile.NewCursor(file, size), limits)}
}

// A StateDict is the contents of a .pdparams or .pdopt file. Nested keys and
// list positions are joined with dots. A lone array has an empty name.
type StateDict struct {
	Tensors []infile.Tensor
	// Values holds what is not an array, such as the state of a learning-rate
	// schedule, in a form that encoding/json accepts.
	Values map[string]any
}

// ReadStateDict describes a pickle that paddle.save wrote.
func ReadStateDict(file io.ReaderAt, size int64) (*StateDict, error) {
	u := newUnpickler(file, size)
	root, err := u.LoadOnly()
	if err != nil {
		return nil, err
	}
	f := flattener{
		unpickler: u,
		dict:      StateDict{Values: map[string]any{}},
		names:     map[string]bool{},
		bytesLeft: maxSharing * size,
	}
	f.visit("", root, 0)
	if f.Err != nil {
		return nil, f.Err
	}
	return &f.dict, nil
}

// ReadNames returns the variable names in a .pdiparams.info file, in the order
// of the records of the .pdiparams file beside it.
func ReadNames(file io.ReaderAt, size int64) ([]string, error) {
	u := newUnpickler(file, size)
	root, err := u.LoadOnly()
	if err != nil {
		return nil, err
	}
	var names []string
	for name := range u.entries(root) {
		names = append(names, name)
	}
	slices.Sort(names)
	return names, u.Err
}

// entries returns the items of a dictionary by key.
func (u *unpickler) entries(value any) map[string]any {
	entries := map[string]any{}
	if dict := pickle.As[*pickle.Dict](u.Reader, value); dict != nil {
		for item := range slices.Chunk(dict.Items, 2) {
			key := u.key(item[0])
			if _, ok := entries[key]; ok {
				u.Failf("a dictionary has the key %.100q twice", key)
			}
			if u.Err != nil {
				break
			}
			entries[key] = item[1]
		}
	}
	return entries
}

func (u *unpickler) key(value any) string {
	u.Spend(16) // what holding a key costs, however short
	if n, ok := value.(int64); ok {
		return strconv.FormatInt(n, 10)
	}
	key := u.String(value)
	if !utf8.ValidString(key) {
		u.Failf("the text %.100q is not UTF-8", key)
	}
	return key
}

// unwrapEval recognizes eval("data", {"data": array}), the one expression that Paddle
// pickles. It returns any other kind of value as it is.
func (u *unpickler) unwrapEval(value any) any {
	call, ok := value.(*pickle.Object)
	if !ok || call.Class != builtinEval || len(call.Args) != 2 {
		return value
	}
	expression, scope := u.String(call.Args[0]), u.entries(call.Args[1])
	if expression != "data" || len(scope) != 1 || scope["data"] == nil {
		u.Failf("refusing to evaluate %.100q", expression)
	}
	return scope["data"]
}

// A flattener turns nested Python objects into a StateDict.
type flattener struct {
	*unpickler
	dict      StateDict
	names     map[string]bool
	visited   int
	bytesLeft int64
}

func (f *flattener) visit(name string, value any, depth int) {
	f.Spend(int64(len(name)))
	f.visited++
	if f.visited > maxEntries {
		f.Failf("the pickle holds more than the limit of %d objects", maxEntries)
	}
	if depth > maxNesting {
		f.Failf("objects are nested deeper than the limit of %d, or contain themselves", maxNesting)
	}
	if f.Err != nil {
		return
	}
	child := func(key string, value any) {
		if name != "" {
			key = name + "." + key
		}
		f.visit(key, value, depth+1)
	}
	value = f.unwrapEval(value)
	items, isSequence := sequenceOf(value)
	if _, ok := value.(*pickle.Dict); ok {
		entries := f.entries(value)
		f.joinSplitArrays(entries)
		for _, key := range slices.Sorted(maps.Keys(entries)) {
			child(key, entries[key])
			if f.Err != nil {
				return
			}
		}
	} else if array, ok := namedArray(value); ok {
		f.addLeaf(name, array)
	} else if isSequence {
		for i := 0; i < len(items) && f.Err == nil; i++ {
			child(strconv.Itoa(i), items[i])
		}
	} else {
		f.addLeaf(name, value)
	}
}

func sequenceOf(value any) (items []any, ok bool) {
	if list, ok := value.(*pickle.List); ok {
		return list.Items, true
	}
	items, ok = value.(pickle.Tuple)
	return items, ok
}

// namedArray unwraps (internal name, array), as Paddle pickles a tensor.
func namedArray(value any) (*pickle.Array, bool) {
	pair, _ := value.(pickle.Tuple)
	if len(pair) != 2 {
		return nil, false
	}
	_, named := pair[0].(pickle.Text)
	array, ok := pair[1].(*pickle.Array)
	return array, named && ok
}

func (f *flattener) addLeaf(name string, value any) {
	if f.names[name] {
		f.Failf("two values are named %.100q", name)
	}
	f.names[name] = true
	switch value := value.(type) {
	case *pickle.Array:
		f.addArray(name, value)
	case nil, bool, int64:
		f.dict.Values[name] = value
	case *big.Int:
		f.Spend(int64(value.BitLen()))
		f.dict.Values[name] = value
	case float64:
		f.dict.Values[name] = value
		if math.IsNaN(value) || math.IsInf(value, 0) {
			f.dict.Values[name] = fmt.Sprint(value)
		}
	case pickle.Text:
		f.dict.Values[name] = f.key(value)
	default:
		f.Failf("%.100q is %s, which cannot be imported", name, pickle.Describe(value))
	}
}

func (f *flattener) addArray(name string, array *pickle.Array) {
	if array.Type.Problem != "" {
		f.Failf("the array %.100q: %s", name, array.Type.Problem)
	}
	t := array.Tensor
	if t.DType == "U16" { // NumPy has no bfloat16, and Paddle no uint16: it saves the one as the other
		t.DType = "BF16"
	}
	f.bytesLeft -= t.Size()
	if f.bytesLeft < 0 {
		f.Failf("repeated arrays add up to more than the limit of %d times the file", maxSharing)
	}
	t.Name = name
	f.dict.Tensors = append(f.dict.Tensors, t)
}

// joinSplitArrays replaces the flat slices of each split array by the array.
func (f *flattener) joinSplitArrays(entries map[string]any) {
	index, ok := entries[splitArraysKey]
	if !ok {
		return
	}
	delete(entries, splitArraysKey)
	for name, layout := range f.entries(index) {
		fields := f.entries(layout)
		sliceNames, _ := sequenceOf(fields["slices"])
		joined := &pickle.Array{}
		var pieces []infile.Span
		for _, sliceName := range sliceNames {
			key := f.key(sliceName)
			slice, _ := entries[key].(*pickle.Array)
			if slice == nil || slice.Type.Problem != "" || slice.ColumnMajor != nil || len(pieces) > 0 && slice.Type != joined.Type {
				f.Failf("the slice %.100q of %.100q is missing or does not fit", key, name)
				return
			}
			delete(entries, key)
			joined.Type = slice.Type
			pieces = append(pieces, slice.Pieces...)
		}
		joined.Tensor = f.TensorOf(joined.Type.Element, f.Shape(fields["OriginShape"]), pieces)
		entries[name] = joined
	}
}
