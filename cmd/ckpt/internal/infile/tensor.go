package infile

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
)

// MaxDimensions bounds the shape of a tensor.
const MaxDimensions = 64

// A Tensor describes an array whose data is still in the file it was found in.
type Tensor struct {
	Name  string
	DType string // as safetensors spells it
	Shape []int64

	Pieces []Span
	// ColumnMajor, if set, is the shape of data stored with its first index
	// varying fastest.
	ColumnMajor []int64
}

// An Element is an element type, as safetensors holds it.
type Element struct {
	DType string
	Size  int64
	// IsPair means an element is stored as two of DType, along a new last dimension.
	IsPair bool
}

// Complex128 is kept as its real and imaginary parts, since safetensors lacks it.
var Complex128 = Element{DType: "F64", Size: 16, IsPair: true}

// NewTensor returns a tensor without data, and how many bytes it needs.
func NewTensor(e Element, shape []int64) (Tensor, int64, error) {
	if len(shape) > MaxDimensions {
		return Tensor{}, 0, fmt.Errorf("a tensor has %d dimensions; the limit is %d", len(shape), MaxDimensions)
	}
	size := e.Size
	for _, dim := range shape {
		if dim < 0 || dim > 0 && size > math.MaxInt64/dim {
			return Tensor{}, 0, fmt.Errorf("impossible tensor shape %v", shape)
		}
		size *= dim
	}
	if e.IsPair {
		shape = append(slices.Clip(shape), 2)
	}
	return Tensor{DType: e.DType, Shape: shape}, size, nil
}

// Size is the length of the tensor's data in bytes.
func (t Tensor) Size() int64 {
	var size int64
	for _, piece := range t.Pieces {
		size += piece.Size
	}
	return size
}

// Copy writes the tensor's data, little-endian and row-major, reading it from
// the file the tensor was found in. Only column-major data is held in memory.
func (t Tensor) Copy(w io.Writer, file io.ReaderAt) error {
	if t.ColumnMajor != nil {
		return t.copyTransposed(w, file)
	}
	for _, piece := range t.Pieces {
		if err := piece.Copy(w, file); err != nil {
			return err
		}
	}
	return nil
}

func (t Tensor) copyTransposed(w io.Writer, file io.ReaderAt) error {
	stored := bytes.NewBuffer(make([]byte, 0, t.Size()+bytes.MinRead))
	if err := t.Pieces[0].Copy(stored, file); err != nil {
		return err
	}
	// Dimensions of 1 do not affect the order.
	shape := slices.DeleteFunc(slices.Clone(t.ColumnMajor), func(dim int64) bool { return dim == 1 })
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

// A Span is a run of bytes that is stored in a file.
type Span struct {
	Offset int64
	Stored int64 // bytes in the file
	Size   int64 // fewer than Stored if each byte is written as a UTF-8 character
}

// Copy writes the bytes.
func (s Span) Copy(w io.Writer, file io.ReaderAt) error {
	var r io.Reader = io.NewSectionReader(file, s.Offset, s.Stored)
	if s.Size < s.Stored {
		r = Latin1Bytes(r)
	}
	_, err := io.CopyN(w, r, s.Size)
	if errors.Is(err, io.EOF) {
		return ErrTruncated
	}
	return err
}
