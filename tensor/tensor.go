// Package tensor holds named dense tensors and saves them as safetensors files.
//
// A [Scope] is the variables of a model, and a part for package checkpoint. [Catalog]
// reads the tensors of a checkpoint without knowing the model.
package tensor

import (
	"fmt"
	"slices"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/safetensors"
)

// A DType is an element type, by its name in the safetensors format.
type DType string

// The element types. Those narrower than a byte are packed.
const (
	Bool       DType = "BOOL"
	U8         DType = "U8"
	U16        DType = "U16"
	U32        DType = "U32"
	U64        DType = "U64"
	I8         DType = "I8"
	I16        DType = "I16"
	I32        DType = "I32"
	I64        DType = "I64"
	F4         DType = "F4"
	F6E2M3     DType = "F6_E2M3"
	F6E3M2     DType = "F6_E3M2"
	F8E4M3     DType = "F8_E4M3"
	F8E4M3FNUZ DType = "F8_E4M3FNUZ"
	F8E5M2     DType = "F8_E5M2"
	F8E5M2FNUZ DType = "F8_E5M2FNUZ"
	F8E8M0     DType = "F8_E8M0"
	F16        DType = "F16"
	BF16       DType = "BF16"
	F32        DType = "F32"
	F64        DType = "F64"
	C64        DType = "C64"
)

// Float16 is the bits of an F16 element.
type Float16 uint16

// BFloat16 is the bits of a BF16 element.
type BFloat16 uint16

// Element lists the Go types of elements. Floats of 8 bits or fewer have none: use
// [Tensor.Bytes].
type Element interface {
	bool | uint8 | uint16 | uint32 | uint64 | int8 | int16 | int32 | int64 |
		Float16 | BFloat16 | float32 | float64 | complex64
}

func dtypeOf[T Element]() DType {
	switch any(*new(T)).(type) {
	case bool:
		return Bool
	case uint8:
		return U8
	case uint16:
		return U16
	case uint32:
		return U32
	case uint64:
		return U64
	case int8:
		return I8
	case int16:
		return I16
	case int32:
		return I32
	case int64:
		return I64
	case Float16:
		return F16
	case BFloat16:
		return BF16
	case float32:
		return F32
	case float64:
		return F64
	}
	return C64
}

// A Tensor is a row-major array. Its memory never moves, not even in a load, so
// slices of it stay valid.
type Tensor struct {
	dtype DType
	shape []int64
	data  []byte
}

// New returns a tensor of zeros. Like make, it panics if there can be no such thing.
func New(dtype DType, shape ...int64) *Tensor {
	size := mustSize(dtype, shape)
	// Words align any element, and the runtime starts large objects on a page.
	data := mem.Bytes(make([]uint64, (size+7)/8))[:size]
	mem.AdviseHugePages(data)
	return &Tensor{dtype, slices.Clone(shape), data}
}

// Of returns a tensor that shares the memory of values. It panics if they do not
// fill the shape.
func Of[T Element](values []T, shape ...int64) *Tensor {
	t := &Tensor{dtypeOf[T](), slices.Clone(shape), mem.Bytes(values)}
	if mustSize(t.dtype, shape) != int64(len(t.data)) {
		panic(fmt.Sprintf("tensor: %d values do not fill shape %v", len(values), shape))
	}
	return t
}

// FromBytes returns a tensor that shares data, which must fill the shape exactly.
// To be read with [Values], data must be aligned for its elements.
func FromBytes(dtype DType, data []byte, shape ...int64) (*Tensor, error) {
	size, err := safetensors.SizeOf(string(dtype), shape)
	if err != nil {
		return nil, err
	}
	if size != int64(len(data)) {
		return nil, fmt.Errorf("%s %v takes %d bytes, not %d", dtype, shape, size, len(data))
	}
	return &Tensor{dtype, slices.Clone(shape), data}, nil
}

// Values returns t's elements, sharing its memory. It panics if they are not of type T.
func Values[T Element](t *Tensor) []T {
	if t.dtype != dtypeOf[T]() {
		panic(fmt.Sprintf("tensor: elements are %s, not %s", t.dtype, dtypeOf[T]()))
	}
	return mem.Values[T](t.data)
}

// DType returns the type of the elements.
func (t *Tensor) DType() DType { return t.dtype }

// Shape returns the extent of each dimension. A scalar has none.
func (t *Tensor) Shape() []int64 { return slices.Clone(t.shape) }

// Bytes returns t's memory. Elements are little-endian.
func (t *Tensor) Bytes() []byte { return t.data }

func mustSize(dtype DType, shape []int64) int64 {
	size, err := safetensors.SizeOf(string(dtype), shape)
	if err != nil {
		panic("tensor: " + err.Error())
	}
	return size
}
