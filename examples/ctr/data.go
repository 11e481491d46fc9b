package main

import (
	"bufio"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/zeebo/xxh3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// A Criteo row is a label, 13 counts and 26 categories.
const (
	numCounts  = 13
	numSlots   = 26
	numColumns = 1 + numCounts + numSlots
)

// An example is one impression, ready for the model.
type example struct {
	click  float32
	counts [numCounts]float32
	keys   [numSlots]uint64
}

// keyOf gives each category of each slot its own row of the embedding table.
func keyOf(slot int, category string) uint64 {
	return xxh3.HashStringSeed(strings.ToLower(category), uint64(slot))
}

// readCriteo reads a file of Criteo rows.
func readCriteo(path string) ([]example, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	examples, err := parseCriteo(transform.NewReader(file, unicode.BOMOverride(transform.Nop)))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return examples, nil
}

// parseCriteo skips blank rows, and any title or header above the first example.
func parseCriteo(r io.Reader) ([]example, error) {
	buffered := bufio.NewReaderSize(r, 1<<16)
	start, err := buffered.Peek(buffered.Size())
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	rows := csv.NewReader(buffered)
	rows.Comma = slices.MaxFunc([]rune{'\t', ',', ';', '|'}, func(a, b rune) int {
		return strings.Count(string(start), string(a)) - strings.Count(string(start), string(b))
	})
	rows.FieldsPerRecord, rows.LazyQuotes, rows.ReuseRecord = -1, true, true

	var examples []example
	for {
		fields, err := rows.Read()
		if errors.Is(err, io.EOF) {
			return examples, nil
		} else if err != nil {
			return nil, err
		}
		for i := range fields {
			fields[i] = strings.TrimSpace(fields[i])
		}
		switch {
		case isBlank(fields):
		case len(examples) == 0 && !slices.ContainsFunc(fields, isNumber):
			err = checkHeader(fields)
		default:
			var e example
			e, err = parseExample(fields)
			examples = append(examples, e)
		}
		if err != nil {
			line, _ := rows.FieldPos(0)
			return nil, fmt.Errorf("line %d: %w", line, err)
		}
	}
}

func isBlank(fields []string) bool {
	return !slices.ContainsFunc(fields, func(field string) bool { return field != "" })
}

func isNumber(field string) bool {
	_, err := strconv.ParseFloat(field, 64)
	return err == nil
}

// checkHeader refuses the usual column names in an unusual order, since columns
// are read by position.
func checkHeader(fields []string) error {
	usual := []string{"label"}
	for i := range numCounts {
		usual = append(usual, fmt.Sprint("i", i+1))
	}
	for i := range numSlots {
		usual = append(usual, fmt.Sprint("c", i+1))
	}
	names := strings.Fields(strings.ToLower(strings.Join(fields, " ")))
	if !slices.Equal(names, usual) && slices.Equal(slices.Sorted(slices.Values(names)), slices.Sorted(slices.Values(usual))) {
		return errors.New("the columns must be in the order label, I1 to I13, C1 to C26")
	}
	return nil
}

func parseExample(fields []string) (example, error) {
	var e example
	if len(fields) < numColumns || !isBlank(fields[numColumns:]) {
		return e, fmt.Errorf("%d columns, want %d: a label, %d counts and %d categories, separated by tabs or commas, on a line that ends in LF or CRLF",
			len(fields), numColumns, numCounts, numSlots)
	}
	label, err := strconv.ParseFloat(fields[0], 32)
	if err != nil || label != 0 && label != 1 {
		return e, fmt.Errorf("the label is %.20q, want 0 or 1", fields[0])
	}
	e.click = float32(label)
	for i, field := range fields[1 : 1+numCounts] {
		if field == "" {
			continue
		}
		// Data frames write 3 as 3.0. Any other point may be a thousands separator.
		count, err := strconv.ParseInt(strings.TrimSuffix(field, ".0"), 10, 64)
		if err != nil {
			return e, fmt.Errorf("column %d is %.20q, want a whole number in plain digits, or nothing", i+2, field)
		}
		e.counts[i] = float32(math.Log1p(float64(max(count, 0))))
	}
	for slot, field := range fields[1+numCounts : numColumns] {
		e.keys[slot] = keyOf(slot, field)
	}
	return e, nil
}

// generate makes n examples, the same on every run. Categories are as skewed as
// real ones, and clicks depend on a few of them and on two counts.
func generate(n int) []example {
	random := rand.New(rand.NewPCG(1, 2))
	category := rand.NewZipf(random, 1.3, 2, 5000)
	examples := make([]example, n)
	for i := range examples {
		e := &examples[i]
		for c := range e.counts {
			e.counts[c] = float32(random.IntN(32)) / 8
		}
		logit := float64(e.counts[0]-e.counts[1])/2 - 1
		for slot := range e.keys {
			e.keys[slot] = keyOf(slot, strconv.FormatUint(category.Uint64(), 16))
			if slot < 6 {
				logit += float64(e.keys[slot]%3) - 1
			}
		}
		draw := random.Float64()
		if draw < sigmoid(logit) {
			e.click = 1
		}
	}
	return examples
}
