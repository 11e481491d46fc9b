package torchfile

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"math/big"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pickle"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
	"github.com/ckpt/ckpt/internal/safetensors"
)

// A converter turns what a pickle holds into a tree of package pystate.
type converter struct {
	*saved
	contents Contents
	path     []any
	// tensors has those met so far, by their *pickle.Array or their place in a storage.
	tensors   map[any]*pystate.Tensor
	visited   int
	bytesLeft int64
	keysOpen  int // how many keys are being converted
}

// convert names unknown objects as if the file lay at path.
func (s *saved) convert(path []any, slack int64) *Contents {
	size := s.pickleFile.Size
	for _, storage := range s.storages {
		size += storage.Size
	}
	c := &converter{saved: s, path: slices.Clip(path), tensors: map[any]*pystate.Tensor{}, bytesLeft: maxSharing*size + slack}
	c.contents.Value, _ = c.value(s.root)
	if dict, ok := c.contents.Value.(*pystate.Dict); ok {
		root, _ := s.root.(*pickle.Dict)
		// A state_dict has the versions of its modules as an attribute, and may have extra state.
		c.contents.IsWeights = root != nil && root.Attributes != nil || hasOnlyTensors(dict)
	}
	c.contents.objects, c.contents.text = int64(c.visited), s.Spent()
	return &c.contents
}

func hasOnlyTensors(dict *pystate.Dict) bool {
	return len(dict.Entries) > 0 && !slices.ContainsFunc(dict.Entries, func(e pystate.Entry) bool {
		_, isTensor := e.Value.(*pystate.Tensor)
		return !isTensor
	})
}

// unknown notes that the value at the present path is left out.
func (c *converter) unknown(what string) (any, bool) {
	path := "its top"
	if len(c.path) > 0 {
		path = pystate.Path(c.path)
	}
	if c.keysOpen > 0 {
		path = "a key in " + path
	}
	c.Spend(int64(len(path) + len(what)))
	c.contents.Unknown = append(c.contents.Unknown, path+" is "+what)
	return nil, false
}

func (c *converter) child(key, value any) (any, bool) {
	c.path = append(c.path, key)
	defer func() { c.path = c.path[:len(c.path)-1] }()
	return c.value(value)
}

func (c *converter) value(value any) (converted any, isKnown bool) {
	c.visited++
	if c.visited > maxObjects {
		c.Failf("the pickle holds more than the limit of %d objects", maxObjects)
	}
	if len(c.path)+c.keysOpen > maxNesting {
		c.Failf("objects are nested deeper than the limit of %d, or contain themselves", maxNesting)
	}
	if c.Err != nil {
		return nil, false
	}
	switch value := unwrapTensor(value).(type) {
	case nil, bool, int64, float64:
		return value, true
	case *big.Int:
		c.Spend(int64(value.BitLen()))
		return value, true
	case pickle.Text:
		if text := c.String(value); utf8.ValidString(text) {
			return text, true
		}
		return c.unknown("text that is not UTF-8")
	case pickle.Bytes:
		return c.bytes("$bytes", value), true
	case pickle.Tuple:
		return c.list("$tuple", value), true
	case *pickle.List:
		return c.list("", value.Items), true
	case *pickle.Dict:
		if value.IsOrdered {
			return c.dict("$ordered_dict", value.Items), true
		}
		return c.dict("", value.Items), true
	case *pickle.Array:
		return c.array(value)
	case *pickle.DType:
		if value.Problem == "" {
			return pystate.Scalar{Tag: "$numpy_dtype", Value: numpyName(value.Element)}, true
		}
	case pickle.Global:
		if d, ok := dtypeNamed(value); ok {
			return pystate.Scalar{Tag: "$torch_dtype", Value: d.name}, true
		}
	case *pickle.Object:
		if v := c.viewOf(value); v != nil {
			return c.tensor(v)
		}
		if converted := c.object(value); converted != nil {
			return converted, true
		}
		return c.unknown(describeObject(value))
	}
	return c.unknown(pickle.Describe(value))
}

func (c *converter) bytes(tag string, data pickle.Bytes) pystate.Scalar {
	return pystate.Scalar{Tag: tag, Value: base64.StdEncoding.EncodeToString([]byte(c.Bytes(data)))}
}

// list puts None in the place of an unknown item, so that the others keep their positions.
func (c *converter) list(tag string, items []any) *pystate.List {
	list := &pystate.List{Tag: tag}
	for i := 0; i < len(items) && c.Err == nil; i++ {
		item, _ := c.child(i, items[i])
		list.Items = append(list.Items, item)
	}
	return list
}

func (c *converter) dict(tag string, items []any) *pystate.Dict {
	dict := &pystate.Dict{Tag: tag}
	for i := 0; i < len(items) && c.Err == nil; i += 2 {
		if key, isKnown := c.key(items[i]); isKnown {
			if value, isKnown := c.child(key, items[i+1]); isKnown {
				dict.Add(key, value)
			}
		}
	}
	return dict
}

func (c *converter) key(value any) (any, bool) {
	c.keysOpen++
	defer func() { c.keysOpen-- }()
	unknowns := len(c.contents.Unknown)
	key, _ := c.value(value)
	if _, isDict := key.(*pystate.Dict); isDict {
		return c.unknown(pickle.Describe(value))
	}
	return key, len(c.contents.Unknown) == unknowns
}

func (c *converter) tensor(v *view) (any, bool) {
	place := fmt.Sprint(v.storage, v.Start, v.Shape, v.Strides, v.isConjugated, v.isNegated)
	return c.tensorAt(place, func() (*pystate.Tensor, error) {
		t, err := v.dtype.newTensor(v.Shape)
		t.Write = v.writerOf(&infile.Mosaic{Shape: v.Shape, ElementSize: v.dtype.size(), Views: []infile.View{v.View}})
		if strings.HasPrefix(v.device, "cuda:") {
			t.Device = v.device
		}
		return t, err
	})
}

// tensorAt gives the same tensor for the same place, so that tied ones are stored once.
func (c *converter) tensorAt(place any, build func() (*pystate.Tensor, error)) (any, bool) {
	if c.keysOpen > 0 {
		return c.unknown("a tensor")
	}
	if c.tensors[place] == nil {
		t, err := build()
		c.Fail(err)
		t.Name = pystate.Path(c.path)
		c.tensors[place], c.bytesLeft = t, c.bytesLeft-t.Size
		c.contents.Tensors++
	}
	if c.bytesLeft < 0 {
		c.Failf("views that overlap or are expanded add up to more than the limit of %d times the file", maxSharing)
	}
	if c.contents.Tensors > maxTensors {
		c.Failf("the file holds more than the limit of %d tensors", maxTensors)
	}
	c.Spend(int64(len(c.tensors[place].Name))) // each use repeats it
	return c.tensors[place], true
}

func (c *converter) array(a *pickle.Array) (any, bool) {
	if a.Type.Problem != "" {
		return c.unknown("a NumPy array (" + a.Type.Problem + ")")
	}
	name := numpyName(a.Type.Element)
	if a.IsScalar {
		data := c.bytes("", pickle.Bytes(a.Pieces[0])).Value
		return pystate.Scalar{Tag: "$numpy_scalar", Value: &pystate.List{Items: []any{name, data}}}, true
	}
	located, file := a.Tensor, c.pickleFile
	return c.tensorAt(a, func() (*pystate.Tensor, error) {
		t := &pystate.Tensor{Entry: safetensors.Entry{DType: a.DType, Shape: a.Shape, Size: a.Size()}, IsNumPy: true}
		if a.Type.IsPair {
			t.Packed = name
		}
		t.Write = func(_ context.Context, w io.Writer) error {
			return file.Read(func(data io.ReaderAt) error { return located.Copy(w, data) })
		}
		return t, nil
	})
}

func numpyName(e infile.Element) string {
	if e == infile.Complex128 {
		return "complex128"
	}
	return pystate.NumPyNames[e.DType]
}
