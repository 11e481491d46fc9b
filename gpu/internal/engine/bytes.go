package engine

import "unsafe"

// Bytes returns the memory of values. Every supported processor and every GPU
// is little-endian.
func Bytes[T any](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(values[0])))
}

// Carve returns the start of memory, which must be aligned for T, as count
// values, and the remainder.
func Carve[T any](memory []byte, count int) (values []T, rest []byte) {
	rest = memory[count*int(unsafe.Sizeof(values[0])):]
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(memory))), count), rest
}
