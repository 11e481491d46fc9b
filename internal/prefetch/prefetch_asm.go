//go:build amd64 || arm64

package prefetch

import "unsafe"

// Line fetches the cache line at p.
//
//go:noescape
func Line(p unsafe.Pointer)

// Span fetches the cache lines of the first, the middle and the last of so many bytes at p.
// That is all of them, for up to 128 bytes.
//
//go:noescape
func Span(p unsafe.Pointer, bytes uintptr)
