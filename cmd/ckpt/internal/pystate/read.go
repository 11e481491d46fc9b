package pystate

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/ckpt/ckpt/checkpoint"
)

// ErrOther is the error for a share that is not the values of a Python state.
var ErrOther = errors.New("it is not a Python state, or needs a newer release of ckpt")

// Leaves are what a stored tree holds, by path.
type Leaves struct {
	// Tensors gives each stored name. Tied tensors have the same. It is empty for what may
	// be a tensor that safetensors cannot hold.
	Tensors map[string]string
	// Values holds what encoding/json takes. A list without dicts or tensors is one value.
	Values map[string]any
}

// IsState reports whether a checkpoint has the parts of a Python state.
func IsState(c *checkpoint.Checkpoint) bool {
	return c.Source(TensorsPart) != nil && c.Source(ValuesPart) != nil
}

// Read returns the leaves of one rank's state, or ErrOther.
func Read(ctx context.Context, share *checkpoint.Share) (Leaves, error) {
	document, err := decode(ctx, share)
	if err != nil {
		return Leaves{}, err
	}
	return leavesOf(document)
}

// ReadValues returns the plain values of a Python state by path, or those of any other JSON
// under the part's name. It returns none for a share that is not JSON.
func ReadValues(ctx context.Context, part string, share *checkpoint.Share) (map[string]any, error) {
	document, err := decode(ctx, share)
	if errors.Is(err, ErrOther) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	leaves, err := leavesOf(document)
	if err != nil || part != ValuesPart {
		leaves = newLeaves()
		leaves.collect(part, document)
	}
	return leaves.Values, nil
}

// Text spells a value of Leaves on one line.
func Text(value any) string {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // it came from JSON
	return strings.TrimSpace(text.String())
}

func decode(ctx context.Context, share *checkpoint.Share) (document any, err error) {
	if len(share.Files) != 1 || share.Files[0].Name() != "value.json" {
		return nil, ErrOther
	}
	text, err := share.Files[0].ReadAll(ctx)
	if err != nil {
		return nil, err
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if decoder.Decode(&document) != nil {
		return nil, ErrOther
	}
	return document, nil
}

func newLeaves() Leaves { return Leaves{map[string]string{}, map[string]any{}} }

func leavesOf(document any) (Leaves, error) {
	leaves := newLeaves()
	fields, _ := document.(map[string]any)
	switch {
	case fields["format"] == json.Number("1") || fields["format"] == json.Number("2"):
	case fields["dcp"] == json.Number("1"):
		tensors, _ := fields["tensors"].(map[string]any)
		for name := range tensors {
			leaves.Tensors[name] = name
		}
		fields, _ = fields["values"].(map[string]any)
	default:
		return leaves, ErrOther
	}
	leaves.collect("", fields["state"])
	delete(leaves.Values, "") // an empty state
	return leaves, nil
}

// collect adds the leaves at or below path, whose value is node.
func (l Leaves) collect(path string, node any) {
	below := func(key string) string { return strings.TrimPrefix(path+"."+key, ".") }
	if value, ok := plain(node); ok {
		l.Values[path] = value
		return
	}
	tag, contents := tagOf(node)
	fields, _ := node.(map[string]any)
	items, isList := contents.([]any)
	switch {
	case slices.Contains(tensorTags, tag):
		l.Tensors[path], _ = contents.(string)
		if fields["dtype"] != nil {
			l.Tensors[path] = ""
		}
	case slices.Contains(opaqueTags, tag):
		l.Tensors[path] = ""
	case slices.Contains(mappingTags, tag):
		for _, item := range items {
			if pair, _ := item.([]any); len(pair) == 2 {
				key, _ := plain(pair[0])
				l.collect(below(fmt.Sprint(key)), pair[1])
			}
		}
	case isList:
		for i, item := range items {
			l.collect(below(strconv.Itoa(i)), item)
		}
	default:
		for key, value := range fields {
			l.collect(below(key), value)
		}
	}
}

var (
	tensorTags  = []string{"$tensor", "$dtensor", "$array", "$jax"}
	opaqueTags  = []string{"$pickle", "$wrapper", "$sparse", "$lazy"}
	mappingTags = []string{"$dict", "$ordered_dict", "$counter", "$defaultdict", "$record"}
	listTags    = []string{"$tuple", "$deque", "$set", "$frozenset", "$torch_size"}
)

// tagOf returns the node itself if it has no tag.
func tagOf(node any) (tag string, contents any) {
	fields, _ := node.(map[string]any)
	for key, value := range fields {
		if strings.HasPrefix(key, "$") {
			return key, value
		}
	}
	return "", node
}

// plain returns the value of a node that holds no dict and no tensor.
func plain(node any) (value any, ok bool) {
	tag, contents := tagOf(node)
	items, isList := contents.([]any)
	switch {
	case isList && (tag == "" || slices.Contains(listTags, tag)):
		values := make([]any, len(items))
		for i, item := range items {
			if values[i], ok = plain(item); !ok {
				return nil, false
			}
		}
		return values, true
	case tag == "":
		_, isDict := node.(map[string]any)
		return node, !isDict
	case tag == "$numpy_scalar":
		return numpyScalar(items), true
	}
	return contents, !slices.Contains(slices.Concat(tensorTags, opaqueTags, mappingTags), tag)
}
