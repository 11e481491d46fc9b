package infile

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// ErrTruncated is matched by the error for a file that is shorter than it says.
var ErrTruncated = errors.New("the file ends early")

// A Cursor reads a file in order and skips data without reading it. Its first
// error sticks: later calls do nothing and return zeros.
type Cursor struct {
	File         io.ReaderAt
	Offset, Size int64
	Err          error
	buffer       *bufio.Reader
}

// NewCursor returns a cursor at the start of a file.
func NewCursor(file io.ReaderAt, size int64) *Cursor {
	return &Cursor{File: file, Size: size, buffer: bufio.NewReader(io.NewSectionReader(file, 0, size))}
}

// Fail records err, unless there is an error already.
func (c *Cursor) Fail(err error) {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = ErrTruncated
	}
	if c.Err == nil {
		c.Err = err
	}
}

// Failf is Fail with a message.
func (c *Cursor) Failf(format string, args ...any) { c.Fail(fmt.Errorf(format, args...)) }

// MoveTo goes to an offset.
func (c *Cursor) MoveTo(offset int64) {
	if ahead := offset - c.Offset; ahead >= 0 && ahead <= int64(c.buffer.Buffered()) {
		_, _ = c.buffer.Discard(int(ahead)) // cannot fail on buffered bytes
	} else {
		c.buffer.Reset(io.NewSectionReader(c.File, offset, c.Size-offset))
	}
	c.Offset = offset
}

// Skip passes over n bytes and returns where they are.
func (c *Cursor) Skip(n uint64) Span {
	if left := uint64(c.Size - c.Offset); n > left {
		c.Failf("%w: %d bytes are declared at offset %d, and %d remain", ErrTruncated, n, c.Offset, left)
	}
	if c.Err != nil {
		return Span{}
	}
	skipped := Span{Offset: c.Offset, Stored: int64(n), Size: int64(n)}
	c.MoveTo(c.Offset + int64(n))
	return skipped
}

// Read fills buf.
func (c *Cursor) Read(buf []byte) {
	if c.Err == nil {
		n, err := io.ReadFull(c.buffer, buf)
		c.Offset += int64(n)
		c.Fail(err)
	}
}

// Uint reads a little-endian number of up to 8 bytes.
func (c *Cursor) Uint(size int) uint64 {
	var buf [8]byte
	c.Read(buf[:size])
	if c.Err != nil {
		return 0
	}
	return binary.LittleEndian.Uint64(buf[:])
}

// Line reads a short line and drops its newline.
func (c *Cursor) Line() string {
	if c.Err != nil {
		return ""
	}
	line, err := c.buffer.ReadSlice('\n')
	c.Offset += int64(len(line))
	c.Fail(err)
	if err != nil {
		return ""
	}
	return string(line[:len(line)-1])
}
