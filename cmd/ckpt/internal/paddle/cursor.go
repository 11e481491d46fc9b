package paddle

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

var errTruncated = errors.New("the file ends early")

// A cursor reads a file in order and skips data without reading it. Its first
// error sticks: later calls do nothing and return zeros.
type cursor struct {
	file         io.ReaderAt
	offset, size int64
	buffer       *bufio.Reader
	err          error
}

func newCursor(file io.ReaderAt, size int64) *cursor {
	return &cursor{file: file, size: size, buffer: bufio.NewReader(io.NewSectionReader(file, 0, size))}
}

func (c *cursor) fail(err error) {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = errTruncated
	}
	if c.err == nil {
		c.err = err
	}
}

func (c *cursor) failf(format string, args ...any) { c.fail(fmt.Errorf(format, args...)) }

func (c *cursor) seek(offset int64) {
	if ahead := offset - c.offset; ahead >= 0 && ahead <= int64(c.buffer.Buffered()) {
		_, _ = c.buffer.Discard(int(ahead)) // cannot fail on buffered bytes
	} else {
		c.buffer.Reset(io.NewSectionReader(c.file, offset, c.size-offset))
	}
	c.offset = offset
}

// skip passes over n bytes and returns where they are.
func (c *cursor) skip(n uint64) span {
	if left := uint64(c.size - c.offset); n > left {
		c.failf("%w: %d bytes are declared at offset %d, and %d remain", errTruncated, n, c.offset, left)
	}
	if c.err != nil {
		return span{}
	}
	skipped := span{offset: c.offset, stored: int64(n), size: int64(n)}
	c.seek(c.offset + int64(n))
	return skipped
}

// read fills buf.
func (c *cursor) read(buf []byte) {
	if c.err == nil {
		n, err := io.ReadFull(c.buffer, buf)
		c.offset += int64(n)
		c.fail(err)
	}
}

// uint reads a little-endian number of up to 8 bytes.
func (c *cursor) uint(size int) uint64 {
	var buf [8]byte
	c.read(buf[:size])
	if c.err != nil {
		return 0
	}
	return binary.LittleEndian.Uint64(buf[:])
}

// line reads a short line and drops its newline.
func (c *cursor) line() string {
	if c.err != nil {
		return ""
	}
	line, err := c.buffer.ReadSlice('\n')
	c.offset += int64(len(line))
	c.fail(err)
	if err != nil {
		return ""
	}
	return string(line[:len(line)-1])
}
