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
)

const (
	maxNesting = 32
	// maxSharing bounds how many times larger than a pickle its tensors are. Only
	// tied weights, which are pickled once, make them larger at all.
	maxSharing = 16

	// splitArraysKey indexes the arrays that were too large for protocols 2 and 3.
	splitArraysKey = "UnpackBigParamInfor@@"
)

// A StateDict is the contents of a .pdparams or .pdopt file. Nested keys and
// list positions are joined with dots. A lone array has an empty name.
type StateDict struct {
	Tensors []Tensor
	// Values holds what is not an array, such as the state of a learning-rate
	// schedule, in a form that encoding/json accepts.
	Values map[string]any
}

// ReadStateDict describes a pickle that paddle.save wrote.
func ReadStateDict(file io.ReaderAt, size int64) (*StateDict, error) {
	u := newUnpickler(file, size)
	root, err := u.load()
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
	if f.err != nil {
		return nil, f.err
	}
	return &f.dict, nil
}

// ReadNames returns the variable names in a .pdiparams.info file, in the order
// of the records of the .pdiparams file beside it.
func ReadNames(file io.ReaderAt, size int64) ([]string, error) {
	u := newUnpickler(file, size)
	root, err := u.load()
	if err != nil {
		return nil, err
	}
	var names []string
	for name := range u.entries(root) {
		names = append(names, name)
	}
	slices.Sort(names)
	return names, u.err
}

// entries returns the items of a dictionary by key.
func (u *unpickler) entries(value any) map[string]any {
	entries := map[string]any{}
	if dict := as[*pyDict](u, value); dict != nil {
		for item := range slices.Chunk(dict.items, 2) {
			key := u.key(item[0])
			if _, ok := entries[key]; ok {
				u.failf("a dictionary has the key %.100q twice", key)
			}
			if u.err != nil {
				break
			}
			entries[key] = item[1]
		}
	}
	return entries
}

func (u *unpickler) key(value any) string {
	u.spendText(16) // what holding a key costs, however short
	if n, ok := value.(int64); ok {
		return strconv.FormatInt(n, 10)
	}
	key := u.text(value)
	if !utf8.ValidString(key) {
		u.failf("the text %.100q is not UTF-8", key)
	}
	return key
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
	f.spendText(int64(len(name)))
	f.visited++
	if f.visited > maxEntries {
		f.failf("the pickle holds more than the limit of %d objects", maxEntries)
	}
	if depth > maxNesting {
		f.failf("objects are nested deeper than the limit of %d, or contain themselves", maxNesting)
	}
	if f.err != nil {
		return
	}
	child := func(key string, value any) {
		if name != "" {
			key = name + "." + key
		}
		f.visit(key, value, depth+1)
	}
	items, isSequence := sequenceOf(value)
	if _, ok := value.(*pyDict); ok {
		entries := f.entries(value)
		f.joinSplitArrays(entries)
		for _, key := range slices.Sorted(maps.Keys(entries)) {
			child(key, entries[key])
			if f.err != nil {
				return
			}
		}
	} else if array, ok := namedArray(value); ok {
		f.addLeaf(name, array)
	} else if isSequence {
		for i := 0; i < len(items) && f.err == nil; i++ {
			child(strconv.Itoa(i), items[i])
		}
	} else {
		f.addLeaf(name, value)
	}
}

func sequenceOf(value any) (items []any, ok bool) {
	if list, ok := value.(*pyList); ok {
		return list.items, true
	}
	items, ok = value.(pyTuple)
	return items, ok
}

// namedArray unwraps (internal name, array), as Paddle pickles a tensor.
func namedArray(value any) (*pyArray, bool) {
	pair, _ := value.(pyTuple)
	if len(pair) != 2 {
		return nil, false
	}
	_, named := pair[0].(pyText)
	array, ok := pair[1].(*pyArray)
	return array, named && ok
}

func (f *flattener) addLeaf(name string, value any) {
	if f.names[name] {
		f.failf("two values are named %.100q", name)
	}
	f.names[name] = true
	switch value := value.(type) {
	case *pyArray:
		f.addTensor(name, value.Tensor)
	case nil, bool, int64:
		f.dict.Values[name] = value
	case *big.Int:
		f.spendText(int64(value.BitLen()))
		f.dict.Values[name] = value
	case float64:
		f.dict.Values[name] = value
		if math.IsNaN(value) || math.IsInf(value, 0) {
			f.dict.Values[name] = fmt.Sprint(value)
		}
	case pyText:
		f.dict.Values[name] = f.key(value)
	default:
		f.failf("%.100q is %s, which cannot be imported", name, describe(value))
	}
}

func (f *flattener) addTensor(name string, t Tensor) {
	if t.pieces == nil {
		f.failf("the array %.100q has no data", name)
	}
	f.bytesLeft -= t.Size()
	if f.bytesLeft < 0 {
		f.failf("repeated arrays add up to more than the limit of %d times the file", maxSharing)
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
		joined := &pyArray{}
		var pieces []span
		for _, sliceName := range sliceNames {
			key := f.key(sliceName)
			slice, _ := entries[key].(*pyArray)
			if slice == nil || slice.columnMajor != nil || len(pieces) > 0 && slice.element != joined.element {
				f.failf("the slice %.100q of %.100q is missing or does not fit", key, name)
				return
			}
			delete(entries, key)
			joined.element = slice.element
			pieces = append(pieces, slice.pieces...)
		}
		joined.Tensor = f.tensorOf(joined.element, f.shape(fields["OriginShape"]), pieces)
		entries[name] = joined
	}
}
