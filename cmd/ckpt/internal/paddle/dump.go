package paddle

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"

	"github.com/klauspost/compress/gzip"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxLine = 256 << 10

	// A gzip dump may expand to freeExpansion, plus maxExpansion times as much as
	// has been read of it. Real dumps expand about threefold.
	freeExpansion = 16 << 20
	maxExpansion  = 200

	// A sparse line has a key and six values or more. A dense line has up to five.
	minSparseValues = 6
)

var (
	gzipMagic = []byte{0x1f, 0x8b}
	dumpName  = regexp.MustCompile(`^part-(\d{3,9})(?:-(\d{5,9}))?(?:\.gz)?$`)
	dumpStart = regexp.MustCompile(`^\s*[-+.\d]`)
)

// A DumpName is the parsed name of one file of a table dump.
type DumpName struct {
	Sparse bool
	// Position counts a table's files from 0: by shard if sparse, else by server.
	Position int
}

// ParseDumpName parses part-SERVER-SHARD or part-SERVER, with or without .gz.
func ParseDumpName(name string) (DumpName, bool) {
	match := dumpName.FindStringSubmatch(name)
	if match == nil {
		return DumpName{}, false
	}
	digits, sparse := match[1], match[2] != ""
	if sparse {
		digits = match[2]
	}
	position, err := strconv.Atoi(digits)
	return DumpName{Sparse: sparse, Position: position}, err == nil
}

// SniffDump reports whether r may be a text dump, and if so of a sparse table.
func SniffDump(r io.Reader) (sparse, ok bool) {
	errStop := errors.New("stop")
	_ = scanLines(r, func(fields [][]byte) error {
		sparse, ok = len(fields) > minSparseValues, dumpStart.Match(fields[0])
		return errStop
	})
	return sparse, ok
}

// ScanSparse calls row for each line of a sparse table's dump, plain or gzip.
// values is reused. Errors, those of row too, name the line.
func ScanSparse(r io.Reader, row func(key uint64, values []float32) error) error {
	var values []float32
	return scanLines(r, func(fields [][]byte) error {
		key, err := strconv.ParseUint(string(fields[0]), 10, 64)
		if err != nil {
			return fmt.Errorf("the key %.40q is not an unsigned 64-bit integer", fields[0])
		}
		values, err = parseValues(values[:0], fields[1:])
		if err != nil {
			return err
		}
		if len(values) < minSparseValues {
			return fmt.Errorf("the row has %d values; a sparse row has at least %d", len(values), minSparseValues)
		}
		return row(key, values)
	})
}

// ScanDense is like ScanSparse for a dense table, whose lines have no key.
func ScanDense(r io.Reader, row func(values []float32) error) error {
	var values []float32
	return scanLines(r, func(fields [][]byte) (err error) {
		values, err = parseValues(values[:0], fields)
		if err != nil {
			return err
		}
		return row(values)
	})
}

func parseValues(values []float32, fields [][]byte) ([]float32, error) {
	for _, field := range fields {
		if bytes.EqualFold(field, []byte("-nan")) { // C++ prints the sign; Go rejects it
			field = field[1:]
		}
		value, err := strconv.ParseFloat(string(field), 32)
		if err != nil {
			return nil, fmt.Errorf("%.40q is not a float32; a dump holds numbers separated by spaces", field)
		}
		values = append(values, float32(value))
	}
	return values, nil
}

// scanLines calls line with the fields of each line that has any.
func scanLines(r io.Reader, line func(fields [][]byte) error) error {
	text, err := decompress(r)
	if err != nil {
		return err
	}
	lines := bufio.NewScanner(decodeText(text))
	lines.Buffer(make([]byte, 64<<10), maxLine)
	lines.Split(splitLines)
	var fields [][]byte
	number := 1
	// After a failed read the last line may be cut short, so it is not parsed.
	for ; lines.Scan() && lines.Err() == nil; number++ {
		fields = slices.AppendSeq(fields[:0], bytes.FieldsSeq(lines.Bytes()))
		if len(fields) == 0 {
			continue
		}
		if err := line(fields); err != nil {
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
		err = fmt.Errorf("gzip: %w", errTruncated)
	}
	return n, err
}
