package paddle

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
)

const (
	// maxEntries bounds the tensors and other values of one file.
	maxEntries     = 500_000
	maxLoDLevels   = 64
	maxDescription = 1024 // bytes of a tensor's protobuf description
)

// elements maps the values of Paddle's VarType.
var elements = map[uint64]infile.Element{
	0:  {DType: "BOOL", Size: 1},
	1:  {DType: "I16", Size: 2},
	2:  {DType: "I32", Size: 4},
	3:  {DType: "I64", Size: 8},
	4:  {DType: "F16", Size: 2},
	5:  {DType: "F32", Size: 4},
	6:  {DType: "F64", Size: 8},
	19: {DType: "U64", Size: 8},
	20: {DType: "U8", Size: 1},
	21: {DType: "I8", Size: 1},
	22: {DType: "BF16", Size: 2},
	23: {DType: "C64", Size: 8},
	24: infile.Complex128,
	32: {DType: "F8_E4M3", Size: 1},
	33: {DType: "F8_E5M2", Size: 1},
}

// A Record is one variable of a LoDTensor file. Files do not store variable
// names, so the Name of each tensor is a suffix to add to one. The values come
// first, with an empty suffix. Sequence offsets follow as ".lod.0" and up, and
// the index of a SelectedRows variable as ".rows" and ".height".
type Record []infile.Tensor

// LooksLikeRecords reports whether a file that starts with head may hold
// LoDTensor records.
func LooksLikeRecords(head []byte) bool {
	return bytes.HasPrefix(head, []byte{0, 0, 0, 0})
}

// ReadRecords describes the variables of a file in Paddle's separate format,
// which holds one, or its combined format, which holds several.
func ReadRecords(file io.ReaderAt, size int64) ([]Record, error) {
	c := infile.NewCursor(file, size)
	var records []Record
	for tensors := 0; len(records) == 0 || c.Offset < size; {
		start := c.Offset
		record, err := readRecord(c)
		if err != nil {
			return nil, fmt.Errorf("LoDTensor record %d, at offset %d: %w", len(records), start, err)
		}
		tensors += len(record)
		if tensors > maxEntries {
			return nil, fmt.Errorf("the file holds more than the limit of %d tensors", maxEntries)
		}
		records = append(records, record)
	}
	return records, nil
}

// readRecord tries both kinds of record, since nothing in the file tells them apart.
func readRecord(c *infile.Cursor) (Record, error) {
	start := c.Offset
	record := readLoDTensor(c)
	err := c.Err
	if err == nil {
		return record, nil
	}
	c.Err = nil
	c.MoveTo(start)
	record = readSelectedRows(c)
	if c.Err != nil {
		return nil, err
	}
	return record, nil
}

func readLoDTensor(c *infile.Cursor) Record {
	readVersion(c)
	levels := c.Uint(8)
	if levels > maxLoDLevels {
		c.Failf("%d LoD levels; the limit is %d", levels, maxLoDLevels)
		return nil
	}
	record := make(Record, 1, 1+levels)
	for level := range levels {
		length := c.Uint(8)
		if length%8 != 0 {
			c.Failf("LoD level %d has %d bytes, which is not a number of offsets", level, length)
		}
		record = append(record, integers(fmt.Sprintf(".lod.%d", level), "U64", c.Skip(length)))
	}
	record[0] = readValues(c)
	return record
}

func readSelectedRows(c *infile.Cursor) Record {
	readVersion(c)
	count := min(c.Uint(8), uint64(c.Size))
	rows := integers(".rows", "I64", c.Skip(8*count))
	height := infile.Tensor{Name: ".height", DType: "I64", Pieces: []infile.Span{c.Skip(8)}}
	return Record{readValues(c), rows, height}
}

func integers(suffix, dtype string, data infile.Span) infile.Tensor {
	return infile.Tensor{Name: suffix, DType: dtype, Shape: []int64{data.Size / 8}, Pieces: []infile.Span{data}}
}

func readVersion(c *infile.Cursor) {
	version := c.Uint(4)
	if version != 0 {
		c.Failf("unknown version %d", version)
	}
}

func readValues(c *infile.Cursor) infile.Tensor {
	readVersion(c)
	length := c.Uint(4)
	if length > maxDescription {
		c.Failf("a tensor description has %d bytes; the limit is %d", length, maxDescription)
		return infile.Tensor{}
	}
	description := make([]byte, length)
	c.Read(description)
	if c.Err != nil {
		return infile.Tensor{}
	}
	t, size, err := parseDescription(description)
	c.Fail(err)
	t.Pieces = []infile.Span{c.Skip(uint64(size))}
	return t
}

// parseDescription decodes a TensorDesc message.
func parseDescription(message []byte) (t infile.Tensor, size int64, err error) {
	const dtypeField, dimensionField = 1, 2
	errMalformed := errors.New("malformed tensor description")
	var e infile.Element
	var shape []int64
	for len(message) > 0 {
		field, wire, n := protowire.ConsumeTag(message)
		if n < 0 || wire != protowire.VarintType {
			return t, 0, errMalformed
		}
		value, m := protowire.ConsumeVarint(message[n:])
		if m < 0 {
			return t, 0, errMalformed
		}
		message = message[n+m:]
		switch field {
		case dtypeField:
			e = elements[value]
			if e.Size == 0 {
				return t, 0, fmt.Errorf("unknown element type %d", value)
			}
		case dimensionField:
			shape = append(shape, int64(value))
		}
	}
	if e.Size == 0 {
		return t, 0, errMalformed
	}
	return infile.NewTensor(e, shape)
}
