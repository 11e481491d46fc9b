// Package infile describes data that stays in an untrusted input file until it is copied out.
//
// A [Cursor] walks a file and locates data without reading it. A [Tensor] is an array in one
// or more runs of bytes, and a [Mosaic] one that is pieced together from strided views.
package infile
