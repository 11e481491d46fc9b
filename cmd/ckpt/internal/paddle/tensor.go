package paddle

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
)

const (
	maxDimensions = 64
	// maxEntries bounds the tensors and other values of one file.
	maxEntries = 500_000
)

// A Tensor describes an array whose data is still in the file it was found in.
type Tensor struct {
	Name  string
	DType string // as safetensors spells it
	Shape []int64

	pieces []span
	// columnMajor, if set, is the shape of data stored with its first index
	// varying fastest.
	columnMajor []int64
}

// An element is one of Paddle's element types.
type element struct {
	dtype string
	size  int64
	// pair means an element is stored as two of dtype, along a new last dimension.
	pair bool
}

// Safetensors has no complex128, so it is kept as its real and imaginary parts.
var complex128Pair = element{dtype: "F64", size: 16, pair: true}

// newTensor returns a tensor without data, and how many bytes it needs.
func newTensor(e element, shape []int64) (Tensor, int64, error) {
	if len(shape) > maxDimensions {
		return Tensor{}, 0, fmt.Errorf("a tensor has %d dimensions; the limit is %d", len(shape), maxDimensions)
	}
	size := e.size
	for _, dim := range shape {
		if dim < 0 || dim > 0 && size > math.MaxInt64/dim {
			return Tensor{}, 0, fmt.Errorf("impossible tensor shape %v", shape)
		}
		size *= dim
	}
	if e.pair {
		shape = append(slices.Clip(shape), 2)
	}
	return Tensor{DType: e.dtype, Shape: shape}, size, nil
}

// Size is the length of the tensor's data in bytes.
func (t Tensor) Size() int64 {
	var size int64
	for _, piece := range t.pieces {
		size += piece.size
	}
	return size
}

// Copy writes the tensor's data, little-endian and row-major, reading it from
// the file the tensor was found in. Only column-major data is held in memory.
func (t Tensor) Copy(w io.Writer, file io.ReaderAt) error {
	if t.columnMajor != nil {
		return t.copyTransposed(w, file)
	}
	for _, piece := range t.pieces {
		if err := piece.copy(w, file); err != nil {
			return err
		}
	}
	return nil
}

func (t Tensor) copyTransposed(w io.Writer, file io.ReaderAt) error {
	stored := bytes.NewBuffer(make([]byte, 0, t.Size()+bytes.MinRead))
	if err := t.pieces[0].copy(stored, file); err != nil {
		return err
	}
	// Dimensions of 1 do not affect the order.
	shape := slices.DeleteFunc(slices.Clone(t.columnMajor), func(dim int64) bool { return dim == 1 })
	out := bufio.NewWriter(w)
	writeRowMajor(out, stored.Bytes(), shape, t.Size()/product(shape))
	return out.Flush()
}

// writeRowMajor writes the column-major elements of data. An error stays in out.
func writeRowMajor(out *bufio.Writer, data []byte, shape []int64, elementSize int64) {
	var visit func(offset, stride int64, dims []int64)
	visit = func(offset, stride int64, dims []int64) {
		if len(dims) == 0 {
			_, _ = out.Write(data[offset:][:elementSize])
			return
		}
		for i := range dims[0] {
			visit(offset+i*stride, stride*dims[0], dims[1:])
		}
	}
	visit(0, elementSize, shape)
}

func product(shape []int64) int64 {
	n := int64(1)
	for _, dim := range shape {
		n *= dim
	}
	return n
}

// A span is a run of bytes that is stored in a file.
type span struct {
	offset int64
	stored int64 // bytes in the file
	size   int64 // fewer than stored if each byte is written as a UTF-8 character
}

func (s span) copy(w io.Writer, file io.ReaderAt) error {
	var r io.Reader = io.NewSectionReader(file, s.offset, s.stored)
	if s.size < s.stored {
		r = latin1Bytes(r)
	}
	_, err := io.CopyN(w, r, s.size)
	if errors.Is(err, io.EOF) {
		return errTruncated
	}
	return err
}
