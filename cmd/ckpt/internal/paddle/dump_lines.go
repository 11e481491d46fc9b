package paddle

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/klauspost/compress/gzip"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
)

const (
	maxLine = 256 << 10

	// A gzip dump may expand to freeExpansion, plus maxExpansion times as much as
	// has been read of it. Real dumps expand about threefold.
	freeExpansion = 16 << 20
	maxExpansion  = 200
)

var gzipMagic = []byte{0x1f, 0x8b}

var errCutLine = errors.New("it has no line end, so the dump was cut short; if you know that it is whole, add one")

// scanLines calls line with the fields of each line that has any. Paddle ends every
// line, and the start of a number is a number too, so a line with no end is an error.
func scanLines(r io.Reader, line func(fields [][]byte) error) error {
	text, err := decompress(r)
	if err != nil {
		return err
	}
	return scanText(decodeText(text), line)
}

func scanText(text io.Reader, line func(fields [][]byte) error) error {
	lines := bufio.NewScanner(text)
	lines.Buffer(make([]byte, 64<<10), maxLine)
	var isEnded bool
	lines.Split(func(data []byte, atEOF bool) (advance int, token []byte, err error) {
		advance, token, err = splitLines(data, atEOF)
		isEnded = advance > len(token)
		return advance, token, err
	})
	var fields [][]byte
	number := 1
	// After a failed read the last line may be cut short, so it is not parsed.
	for ; lines.Scan() && lines.Err() == nil; number++ {
		fields = slices.AppendSeq(fields[:0], bytes.FieldsSeq(lines.Bytes()))
		if len(fields) == 0 {
			continue
		}
		err := errCutLine
		if isEnded {
			err = line(fields)
		}
		if err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("line %d is longer than the limit of %d bytes", number, maxLine)
	}
	return lines.Err()
}

// splitLines is bufio.ScanLines, except that a lone CR also ends a line.
func splitLines(data []byte, atEOF bool) (advance int, line []byte, err error) {
	if i := bytes.IndexAny(data, "\r\n"); i >= 0 && data[i] == '\r' && i+1 < len(data) && data[i+1] != '\n' {
		return i + 1, data[:i], nil
	}
	return bufio.ScanLines(data, atEOF)
}

// decodeText honours and removes a byte order mark.
func decodeText(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// decompress returns the contents of r if it is gzip, and otherwise r.
func decompress(r io.Reader) (io.Reader, error) {
	stored := &countingReader{r: r}
	buffered := bufio.NewReader(stored)
	magic, err := buffered.Peek(len(gzipMagic))
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if !bytes.Equal(magic, gzipMagic) {
		return buffered, nil
	}
	expanded, err := gzip.NewReader(buffered)
	if err != nil {
		return nil, fmt.Errorf("gzip: %w", err)
	}
	return &bombGuard{stored: stored, expanded: countingReader{r: expanded}}, nil
}

type countingReader struct {
	r     io.Reader
	count int64
}

func (c *countingReader) Read(p []byte) (int, error) {
	n, err := c.r.Read(p)
	c.count += int64(n)
	return n, err
}

// A bombGuard stops a gzip stream that expands beyond the limit.
type bombGuard struct {
	stored   *countingReader
	expanded countingReader
}

func (g *bombGuard) Read(p []byte) (int, error) {
	if g.expanded.count > freeExpansion+maxExpansion*g.stored.count {
		return 0, fmt.Errorf("the gzip data expands more than the limit of %d times; if it is genuine, decompress it first", maxExpansion)
	}
	n, err := g.expanded.Read(p)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("gzip: %w", infile.ErrTruncated)
	}
	return n, err
}
