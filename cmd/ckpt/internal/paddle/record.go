package paddle

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"google.golang.org/protobuf/encoding/protowire"
)

const (
	maxLoDLevels   = 64
	maxDescription = 1024 // bytes of a tensor's protobuf description
)

// elements maps the values of Paddle's VarType.
var elements = map[uint64]element{
	0:  {dtype: "BOOL", size: 1},
	1:  {dtype: "I16", size: 2},
	2:  {dtype: "I32", size: 4},
	3:  {dtype: "I64", size: 8},
	4:  {dtype: "F16", size: 2},
	5:  {dtype: "F32", size: 4},
	6:  {dtype: "F64", size: 8},
	19: {dtype: "U64", size: 8},
	20: {dtype: "U8", size: 1},
	21: {dtype: "I8", size: 1},
	22: {dtype: "BF16", size: 2},
	23: {dtype: "C64", size: 8},
	24: complex128Pair,
	32: {dtype: "F8_E4M3", size: 1},
	33: {dtype: "F8_E5M2", size: 1},
}

// A Record is one variable of a LoDTensor file. Files do not store variable
// names, so the Name of each tensor is a suffix to add to one. The values come
// first, with an empty suffix. Sequence offsets follow as ".lod.0" and up, and
// the index of a SelectedRows variable as ".rows" and ".height".
type Record []Tensor

// LooksLikeRecords reports whether a file that starts with head may hold
// LoDTensor records.
func LooksLikeRecords(head []byte) bool {
	return bytes.HasPrefix(head, []byte{0, 0, 0, 0})
}

// ReadRecords describes the variables of a file in Paddle's separate format,
// which holds one, or its combined format, which holds several.
func ReadRecords(file io.ReaderAt, size int64) ([]Record, error) {
	c := newCursor(file, size)
	var records []Record
	for tensors := 0; len(records) == 0 || c.offset < size; {
		start := c.offset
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
func readRecord(c *cursor) (Record, error) {
	start := c.offset
	record := readLoDTensor(c)
	err := c.err
	if err == nil {
		return record, nil
	}
	c.err = nil
	c.seek(start)
	record = readSelectedRows(c)
	if c.err != nil {
		return nil, err
	}
	return record, nil
}

func readLoDTensor(c *cursor) Record {
	readVersion(c)
	levels := c.uint(8)
	if levels > maxLoDLevels {
		c.failf("%d LoD levels; the limit is %d", levels, maxLoDLevels)
		return nil
	}
	record := make(Record, 1, 1+levels)
	for level := range levels {
		length := c.uint(8)
		if length%8 != 0 {
			c.failf("LoD level %d has %d bytes, which is not a number of offsets", level, length)
		}
		record = append(record, integers(fmt.Sprintf(".lod.%d", level), "U64", c.skip(length)))
	}
	record[0] = readValues(c)
	return record
}

func readSelectedRows(c *cursor) Record {
	readVersion(c)
	count := min(c.uint(8), uint64(c.size))
	rows := integers(".rows", "I64", c.skip(8*count))
	height := Tensor{Name: ".height", DType: "I64", pieces: []span{c.skip(8)}}
	return Record{readValues(c), rows, height}
}

func integers(suffix, dtype string, data span) Tensor {
	return Tensor{Name: suffix, DType: dtype, Shape: []int64{data.size / 8}, pieces: []span{data}}
}

func readVersion(c *cursor) {
	version := c.uint(4)
	if version != 0 {
		c.failf("unknown version %d", version)
	}
}

func readValues(c *cursor) Tensor {
	readVersion(c)
	length := c.uint(4)
	if length > maxDescription {
		c.failf("a tensor description has %d bytes; the limit is %d", length, maxDescription)
		return Tensor{}
	}
	description := make([]byte, length)
	c.read(description)
	if c.err != nil {
		return Tensor{}
	}
	t, size, err := parseDescription(description)
	c.fail(err)
	t.pieces = []span{c.skip(uint64(size))}
	return t
}

// parseDescription decodes a TensorDesc message.
func parseDescription(message []byte) (t Tensor, size int64, err error) {
	const dtypeField, dimensionField = 1, 2
	errMalformed := errors.New("malformed tensor description")
	var e element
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
			if e.size == 0 {
				return t, 0, fmt.Errorf("unknown element type %d", value)
			}
		case dimensionField:
			shape = append(shape, int64(value))
		}
	}
	if e.size == 0 {
		return t, 0, errMalformed
	}
	return newTensor(e, shape)
}
