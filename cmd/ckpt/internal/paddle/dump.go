package paddle

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
)

// A sparse line has a key and six values or more. A dense line has up to five.
const minSparseValues = 6

var (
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
	text, err := decompress(r)
	if err != nil {
		return false, false
	}
	// One that is cut short in its first line is a dump too.
	ended, errStop := io.MultiReader(decodeText(text), strings.NewReader("\n")), errors.New("stop")
	_ = scanText(ended, func(fields [][]byte) error {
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
