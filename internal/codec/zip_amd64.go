//go:build !purego

package codec

// unzipVectors does as much of unzip as SSE2 can, and returns how many bytes of
// even and odd it filled.
//
//go:noescape
func unzipVectors(even, odd, src []byte) int

// zipVectors is the same for zip.
//
//go:noescape
func zipVectors(dst, even, odd []byte) int
