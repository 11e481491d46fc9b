//go:build !amd64 && !arm64

package prefetch

import "unsafe"

// Line does nothing on this processor.
func Line(unsafe.Pointer) {}

// Span does nothing on this processor.
func Span(unsafe.Pointer, uintptr) {}
