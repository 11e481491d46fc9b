package mem

import "unsafe"

// Bytes returns the memory of values, without a copy. T must hold no pointers.
// Every supported processor and every GPU is little-endian, so numbers already
// have the layout of our files and messages.
func Bytes[T any](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*SizeOf[T]())
}

// Values is the reverse of Bytes: it returns the whole values that b holds, or nil
// if there are none. b must be aligned for T.
func Values[T any](b []byte) []T {
	if len(b) < SizeOf[T]() {
		return nil // its memory may be too small to point a *T at
	}
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/SizeOf[T]())
}

// SizeOf returns the bytes that a T takes in a slice.
func SizeOf[T any]() int {
	var value T
	return int(unsafe.Sizeof(value))
}
