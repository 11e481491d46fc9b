// Package safetensors reads and writes the headers of safetensors files: an 8-byte
// length, a JSON index, and then the tensors' bytes with no gaps.
package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// The limits of a header. The first is the reference library's.
const (
	MaxHeaderBytes = 100_000_000
	MaxTensors     = 1 << 20
	MaxDimensions  = 64

	metadataKey = "__metadata__"
)

// ErrFormat is matched by every error about a header's contents.
var ErrFormat = errors.New("invalid safetensors file")

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrFormat, fmt.Sprintf(format, args...))
}

// Bits returns the width of one element, or 0 for an unknown dtype.
func Bits(dtype string) int64 {
	switch dtype {
	case "F4":
		return 4
	case "F6_E2M3", "F6_E3M2":
		return 6
	case "BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ":
		return 8
	case "I16", "U16", "F16", "BF16":
		return 16
	case "I32", "U32", "F32":
		return 32
	case "I64", "U64", "F64", "C64":
		return 64
	}
	return 0
}

// SizeOf returns how many bytes a tensor takes.
func SizeOf(dtype string, shape []int64) (int64, error) {
	size := uint64(Bits(dtype))
	if size == 0 {
		return 0, fmt.Errorf("unknown dtype %.20q", dtype)
	}
	if len(shape) > MaxDimensions {
		return 0, fmt.Errorf("%d dimensions exceed the limit of %d", len(shape), MaxDimensions)
	}
	for _, extent := range shape {
		var overflow uint64
		overflow, size = bits.Mul64(size, uint64(extent))
		if extent < 0 || overflow != 0 || size > 1<<56 {
			return 0, fmt.Errorf("impossible shape %v", shape)
		}
	}
	if size%8 != 0 {
		return 0, fmt.Errorf("shape %v of %s does not fill whole bytes", shape, dtype)
	}
	return int64(size / 8), nil
}

// CheckName refuses a tensor name that a header cannot hold.
func CheckName(name string) error {
	if name == metadataKey || !utf8.ValidString(name) {
		return fmt.Errorf("%q cannot be the name of a tensor", name)
	}
	return nil
}

// An Entry is one tensor of a file.
type Entry struct {
	Name  string
	DType string
	Shape []int64
	// Offset counts from the start of the file.
	Offset, Size int64
}

// EncodeHeader returns the bytes that precede the tensors, padded to a multiple of
// align. It lays the entries out in the order given, and sets their Offset from
// their Size.
func EncodeHeader(entries []Entry, align int) ([]byte, error) {
	return Header{Entries: entries}.Encode(align)
}

// A Header is the entries of a file along with its metadata.
type Header struct {
	Entries  []Entry
	Metadata map[string]string
}

// Encode is EncodeHeader with the metadata.
func (h Header) Encode(align int) ([]byte, error) {
	entries := h.Entries
	out := append(make([]byte, 8, 80*len(entries)+align), '{')
	if len(h.Metadata) > 0 {
		text, _ := json.Marshal(h.Metadata) // strings always marshal
		out = append(append(appendString(out, metadataKey), ':'), text...)
	}
	var at int64
	for i, e := range entries {
		if i > 0 || len(h.Metadata) > 0 {
			out = append(out, ',')
		}
		out = append(appendString(out, e.Name), `:{"dtype":"`...)
		out = append(append(out, e.DType...), `","shape":`...)
		out = append(appendList(out, e.Shape...), `,"data_offsets":`...)
		out = append(appendList(out, at, at+e.Size), '}')
		at += e.Size
	}
	out = append(out, '}')
	out = append(out, strings.Repeat(" ", (align-len(out)%align)%align)...)
	if len(out)-8 > MaxHeaderBytes || len(entries) > MaxTensors {
		return nil, fmt.Errorf("%d tensors exceed what one safetensors header holds", len(entries))
	}
	binary.LittleEndian.PutUint64(out, uint64(len(out)-8))
	at = int64(len(out))
	for i := range entries {
		entries[i].Offset = at
		at += entries[i].Size
	}
	return out, nil
}

func appendString(out []byte, text string) []byte {
	if strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r == '"' || r == '\\' }) {
		quoted, _ := json.Marshal(text) // a string always marshals
		return append(out, quoted...)
	}
	return append(append(append(out, '"'), text...), '"')
}

func appendList(out []byte, values ...int64) []byte {
	out = append(out, '[')
	for i, v := range values {
		if i > 0 {
			out = append(out, ',')
		}
		out = strconv.AppendInt(out, v, 10)
	}
	return append(out, ']')
}

// HeaderSize returns the length of the whole header, given a file's size and first
// 8 bytes.
func HeaderSize(start []byte, fileSize int64) (int64, error) {
	if len(start) < 8 || fileSize < 8 {
		return 0, invalid("it has only %d bytes", fileSize)
	}
	n := binary.LittleEndian.Uint64(start)
	if n > MaxHeaderBytes || int64(n) > fileSize-8 {
		return 0, invalid("a header of %d bytes exceeds the file or the limit of %d", n, MaxHeaderBytes)
	}
	return int64(n) + 8, nil
}

// Read leaves r at the first tensor, and returns the entries in file order.
func Read(r io.Reader, fileSize int64) (Header, error) {
	header := make([]byte, min(8, fileSize))
	if _, err := io.ReadFull(r, header); err != nil {
		return Header{}, err
	}
	size, err := HeaderSize(header, fileSize)
	if err != nil {
		return Header{}, err
	}
	header = append(header, make([]byte, size-8)...)
	if _, err := io.ReadFull(r, header[8:]); err != nil {
		return Header{}, err
	}
	return parse(header, fileSize)
}

// ParseHeader returns the entries of a whole header in file order. They are known
// to tile the rest of the file exactly.
func ParseHeader(header []byte, fileSize int64) ([]Entry, error) {
	h, err := parse(header, fileSize)
	return h.Entries, err
}

func parse(header []byte, fileSize int64) (h Header, err error) {
	text := header[8:]
	if !utf8.Valid(text) || !json.Valid(text) {
		return Header{}, invalid("the header is not JSON")
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	open, _ := decoder.Token()
	if open != json.Delim('{') {
		return Header{}, invalid("the header is not a JSON object")
	}
	var entries []Entry
	seen := map[string]bool{}
	for decoder.More() {
		key, _ := decoder.Token() // valid JSON has a string here
		name, _ := key.(string)
		if seen[name] || len(entries) == MaxTensors {
			return Header{}, invalid("%.200q is listed twice, or beyond the limit of %d tensors", name, MaxTensors)
		}
		seen[name] = true
		if name == metadataKey {
			h.Metadata, err = parseMetadata(decoder)
			if err != nil {
				return Header{}, invalid("metadata: %v", err)
			}
			continue
		}
		entry, err := parseEntry(decoder)
		if err != nil {
			return Header{}, invalid("tensor %.200q: %v", name, err)
		}
		entry.Name, entry.Offset = name, entry.Offset+int64(len(header))
		entries = append(entries, entry)
	}

	slices.SortStableFunc(entries, func(a, b Entry) int { return cmp.Or(cmp.Compare(a.Offset, b.Offset), cmp.Compare(a.Size, b.Size)) })
	at := int64(len(header))
	for _, e := range entries {
		if e.Offset != at || e.Size > fileSize-at {
			return Header{}, invalid("tensor %.200q overlaps another, follows a gap or runs past the end", e.Name)
		}
		at += e.Size
	}
	if at != fileSize {
		return Header{}, invalid("%d bytes follow the last tensor", fileSize-at)
	}
	h.Entries = entries
	return h, nil
}

// parseMetadata keeps a value that is not a string, as the format wants, as its JSON.
func parseMetadata(decoder *json.Decoder) (map[string]string, error) {
	var raw map[string]json.RawMessage
	if err := decoder.Decode(&raw); err != nil {
		return nil, err
	}
	metadata := map[string]string{}
	for key, value := range raw {
		text := string(value)
		_ = json.Unmarshal(value, &text) // leaves text alone unless value is a string
		metadata[key] = text
	}
	return metadata, nil
}

func parseEntry(decoder *json.Decoder) (Entry, error) {
	var raw struct {
		DType   string    `json:"dtype"`
		Shape   shortList `json:"shape"`
		Offsets shortList `json:"data_offsets"`
	}
	if err := decoder.Decode(&raw); err != nil {
		return Entry{}, err
	}
	size, err := SizeOf(raw.DType, raw.Shape)
	if err == nil && (len(raw.Offsets) != 2 || raw.Offsets[0] < 0 || raw.Offsets[1] < 0 || raw.Offsets[1]-raw.Offsets[0] != size) {
		err = fmt.Errorf("offsets %v do not fit its %d bytes", raw.Offsets, size)
	}
	if err != nil {
		return Entry{}, err
	}
	return Entry{DType: raw.DType, Shape: raw.Shape, Offset: raw.Offsets[0], Size: size}, nil
}

// A shortList is refused before it is decoded if it is too long.
type shortList []int64

func (l *shortList) UnmarshalJSON(data []byte) error {
	if bytes.Count(data, []byte(",")) >= MaxDimensions {
		return fmt.Errorf("more than %d dimensions", MaxDimensions)
	}
	return json.Unmarshal(data, (*[]int64)(l))
}
