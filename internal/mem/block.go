package mem

import "io"

// BlockSize is the size of a pooled block.
const BlockSize = 4 << 20

var blocks = Pool{New: func() any { return (*[BlockSize]byte)(Aligned(BlockSize)) }}

// GetBlock lends a page-aligned block with arbitrary contents.
func GetBlock() []byte { return blocks.Get().(*[BlockSize]byte)[:] }

// PutBlock takes back a block, or any slice that starts where it does.
func PutBlock(b []byte) { blocks.Put((*[BlockSize]byte)(b[:BlockSize])) }

// Pump copies r to w through a pooled block, which direct I/O takes as it is.
func Pump(w io.Writer, r io.Reader) error {
	block := GetBlock()
	defer PutBlock(block)
	// The wrappers hide WriteTo and ReadFrom, which would bypass the block.
	_, err := io.CopyBuffer(struct{ io.Writer }{w}, struct{ io.Reader }{r}, block)
	return err
}
