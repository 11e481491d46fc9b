package pickle

import (
	"fmt"
	"math/big"
	"strings"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
)

// Python's values are nil, bool, int64, *big.Int, float64, *DType, *Array and these.
type (
	// A Text is a str, or the bytes of Python 2, which pickles spell alike.
	Text infile.Span
	// A Bytes is a bytes object.
	Bytes infile.Span
	// A Tuple is a tuple.
	Tuple []any
	// A List is a list.
	List struct{ Items []any }
	// A Dict is a dict or an OrderedDict. Its Items are keys and values in turn.
	Dict struct {
		Items     []any
		IsOrdered bool
		// Attributes is the state of an OrderedDict.
		Attributes any
	}
	// A Global is the name of a class or function. Nothing is ever imported.
	Global string
	// A Persistent stands for an object that the file keeps outside of the pickle.
	Persistent struct{ ID any }
)

// An Object is a call that was not made, and what the pickle would have put into its result.
type Object struct {
	Class Global
	Args  Tuple
	State any
	// Items were appended to it. Entries were set in it, and are keys and values in turn.
	Items, Entries []any
}

// String reads a Text from the file.
func (r *Reader) String(value any) string {
	text := As[Text](r, value)
	if known, ok := r.strings[text]; ok {
		r.Spend(text.Size)
		return known
	}
	read := r.Bytes(Bytes(text))
	r.strings[text] = read
	return read
}

// Bytes reads data from the file, within the limits of a string.
func (r *Reader) Bytes(data Bytes) string {
	if data.Size > r.opts.String {
		r.Failf("a string has %d bytes; the limit is %d", data.Size, r.opts.String)
	}
	r.Spend(data.Size)
	if r.Err != nil {
		return ""
	}
	var read strings.Builder
	r.Fail(infile.Span(data).Copy(&read, r.File))
	return read.String()
}

// Spend counts bytes against Options.Text. It keeps a pickle from multiplying one string by
// referring to it often.
func (r *Reader) Spend(size int64) {
	r.textLeft -= size
	if r.textLeft < 0 {
		r.Failf("names and strings add up to more than the limit of %d MiB", r.opts.Text>>20)
	}
}

// Spent returns how much has counted against Options.Text.
func (r *Reader) Spent() int64 { return r.opts.Text - r.textLeft }

// As returns value as a T, or fails r and returns the zero T.
func As[T any](r *Reader, value any) T {
	typed, ok := value.(T)
	if !ok {
		r.Failf("found %s where %s belongs", Describe(value), Describe(typed))
	}
	return typed
}

// Describe says what kind of value it is, for a message.
func Describe(value any) string {
	switch value := value.(type) {
	case nil:
		return "None"
	case bool:
		return "a boolean"
	case int64:
		return "an integer"
	case *big.Int:
		return "a huge integer"
	case float64:
		return "a float"
	case Text:
		return "a string"
	case Bytes:
		return "bytes"
	case Tuple:
		return "a tuple"
	case *List:
		return "a list"
	case *Dict:
		return "a dictionary"
	case *DType:
		return "a dtype"
	case *Array:
		return "an array"
	case *Persistent:
		return "a storage"
	case *Object:
		if value != nil {
			return fmt.Sprintf("a %.200s", value.Class)
		}
	case Global:
		return strings.TrimSpace(fmt.Sprintf("the class or function %.200s", value))
	}
	return "an object"
}
