package torchfile

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/pickle"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pystate"
)

// object converts one of a few classes that hold only data, and returns nil for any other.
func (c *converter) object(o *pickle.Object) any {
	var first any
	if len(o.Args) > 0 {
		first = o.Args[0]
	}
	switch o.Class {
	case "builtins.set", "builtins.frozenset":
		return c.list("$"+strings.TrimPrefix(string(o.Class), "builtins."), slices.Concat(c.optionalItems(first), o.Items))
	case "collections.deque":
		return c.deque(o, first)
	case "collections.Counter":
		return c.dictOf("$counter", first)
	case "collections.defaultdict":
		return c.defaultDict(o, first)
	case "argparse.Namespace", "types.SimpleNamespace":
		return c.dictOf("", o.State)
	case "torch._utils._rebuild_sparse_tensor":
		return c.sparse(o)
	}
	if strings.Contains(string(o.Class), "lightning") && strings.HasSuffix(string(o.Class), ".AttributeDict") {
		return c.dict("", o.Entries)
	}
	return c.scalar(o, first)
}

// scalar returns a pystate.Scalar, or nil.
func (c *converter) scalar(o *pickle.Object, first any) any {
	integers := func(tag string, items any) any {
		return pystate.Scalar{Tag: tag, Value: pystate.Integers(c.Shape(items))}
	}
	switch count := len(o.Args); {
	case o.Class == "torch.Size" && count == 1:
		return integers("$torch_size", first)
	case (o.Class == "builtins.range" || o.Class == "builtins.xrange") && count == 3:
		return integers("$range", o.Args)
	case o.Class == "datetime.timedelta" && count == 3:
		return integers("$timedelta", o.Args)
	case o.Class == "torch.device" && count == 1:
		return pystate.Scalar{Tag: "$torch_device", Value: c.String(first)}
	case o.Class == "torch.device" && count == 2:
		return pystate.Scalar{Tag: "$torch_device", Value: fmt.Sprint(c.String(first), ":", pickle.As[int64](c.Reader, o.Args[1]))}
	case o.Class == "builtins.complex" && count == 2:
		text := fmt.Sprintf("(%v%+gj)", pickle.As[float64](c.Reader, first), pickle.As[float64](c.Reader, o.Args[1]))
		return pystate.Scalar{Tag: "$complex", Value: text}
	case o.Class == "builtins.bytearray" && count <= 1:
		data, isBytes := first.(pickle.Bytes)
		if isBytes || count == 0 {
			return c.bytes("$bytearray", data)
		}
	case o.Class == "pathlib.PosixPath":
		return pystate.Scalar{Tag: "$path", Value: c.joinPath(o.Args)}
	}
	return nil
}

// joinPath leaves ".." in place, as Python does.
func (c *converter) joinPath(parts []any) (joined string) {
	for _, part := range parts {
		if text := c.String(part); path.IsAbs(text) || joined == "" {
			joined = text
		} else {
			joined = strings.TrimSuffix(joined, "/") + "/" + text
		}
		c.Spend(int64(len(joined)))
	}
	return joined
}

func (c *converter) optionalItems(value any) []any {
	if value == nil {
		return nil
	}
	return itemsOf(c.Reader, value)
}

func (c *converter) dictOf(tag string, value any) *pystate.Dict {
	if dict, ok := value.(*pickle.Dict); ok {
		return c.dict(tag, dict.Items)
	}
	return &pystate.Dict{Tag: tag}
}

func (c *converter) deque(o *pickle.Object, first any) *pystate.List {
	list := c.list("$deque", slices.Concat(c.optionalItems(first), o.Items))
	list.Fields = []pystate.Entry{{Key: "maxlen"}}
	if len(o.Args) == 2 && o.Args[1] != nil {
		list.Fields[0].Value = pickle.As[int64](c.Reader, o.Args[1])
	}
	return list
}

// defaultDict gives a plain dict if a load could not make the factory.
func (c *converter) defaultDict(o *pickle.Object, factory any) *pystate.Dict {
	global, _ := factory.(pickle.Global)
	name := strings.Replace(strings.TrimPrefix(string(global), "builtins."), "long", "int", 1)
	if !slices.Contains([]string{"int", "float", "list", "dict", "set"}, name) {
		return c.dict("", o.Entries)
	}
	dict := c.dict("$defaultdict", o.Entries)
	dict.Fields = []pystate.Entry{{Key: "factory", Value: name}}
	return dict
}

// sparse converts a tensor in the coordinate layout, and returns nil for the others.
func (c *converter) sparse(o *pickle.Object) any {
	if len(o.Args) != 2 {
		return nil
	}
	layout, _ := o.Args[0].(*pickle.Object)
	parts, _ := o.Args[1].(pickle.Tuple)
	if layout == nil || len(layout.Args) != 1 || c.String(layout.Args[0]) != "torch.sparse_coo" || len(parts) < 3 {
		return nil
	}
	dict := &pystate.Dict{Tag: "$sparse", Fields: []pystate.Entry{
		{Key: "shape", Value: pystate.Integers(sizeOf(c.Reader, parts[2]))},
		{Key: "is_coalesced", Value: parts[len(parts)-1] == true},
	}}
	for i, name := range []string{"indices", "values"} {
		part, isKnown := c.child(name, parts[i])
		if !isKnown {
			return nil
		}
		dict.Add(name, part)
	}
	return dict
}

// sizeOf reads a torch.Size or a tuple.
func sizeOf(r *pickle.Reader, value any) []int64 {
	if size, ok := value.(*pickle.Object); ok && len(size.Args) == 1 {
		value = size.Args[0]
	}
	return r.Shape(pickle.Tuple(itemsOf(r, value)))
}

func describeObject(o *pickle.Object) string {
	switch strings.TrimPrefix(string(o.Class), "torch._utils._rebuild_") {
	case "qtensor":
		return "a quantized tensor"
	case "sparse_tensor":
		return "a sparse tensor in a compressed layout"
	case "nested_tensor":
		return "a nested tensor"
	case "meta_tensor_no_storage":
		return "a tensor on the meta device, which has no data"
	case "tensor", "tensor_v2", "tensor_v3":
		return "a tensor of an unknown type"
	}
	return pickle.Describe(o)
}
