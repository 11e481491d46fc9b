// Package pystate writes and reads the part "values" of a Python state, which
// docs/reference/format.md describes.
package pystate

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/internal/safetensors"
)

// The parts of a Python state.
const (
	TensorsPart = "tensors"
	ValuesPart  = "values"
)

// A state is a tree of nil, bool, int64, *big.Int, float64, string and these.
type (
	// A Dict is a mapping. Its Tag is empty for a plain dict.
	Dict struct {
		Tag     string
		Entries []Entry
		// Fields stand beside the tag, such as a defaultdict's factory.
		Fields []Entry
	}
	// A List is a sequence. Its Tag is empty for a plain list.
	List struct {
		Tag    string
		Items  []any
		Fields []Entry
	}
	// A Scalar is a tagged value that holds no others. Value is a string or a plain List.
	Scalar struct {
		Tag   string
		Value any
	}
	// A Tensor is stored once, however often the tree has it. Encode sets its name.
	Tensor struct {
		safetensors.Entry
		IsNumPy bool
		// Packed names an element type that safetensors lacks, and Device the GPU that held it.
		Packed, Device string
		Write          func(context.Context, io.Writer) error
	}
)

// An Entry is a key and its value.
type Entry struct{ Key, Value any }

// Get returns the value of a key that is text, or nil. d may be nil.
func (d *Dict) Get(key string) any {
	if d == nil {
		return nil
	}
	if i := slices.IndexFunc(d.Entries, func(e Entry) bool { return e.Key == key }); i >= 0 {
		return d.Entries[i].Value
	}
	return nil
}

// Add appends an entry.
func (d *Dict) Add(key, value any) { d.Entries = append(d.Entries, Entry{key, value}) }

// Path joins keys with dots.
func Path(keys []any) string { return join(keys, ".") }

func join(keys []any, separator string) string {
	texts := make([]string, len(keys))
	for i, key := range keys {
		switch key := key.(type) {
		case nil:
			texts[i] = "None"
		case *List:
			texts[i] = "(" + join(key.Items, ", ") + ")"
		case Scalar:
			texts[i] = join([]any{key.Value}, "")
		default:
			texts[i] = fmt.Sprint(key)
		}
	}
	return strings.Join(texts, separator)
}
