package dataset

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"

	"github.com/zeebo/xxh3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxLineBytes = 4 << 20

// A file is the examples of one file. Each one's values lie together, slot after slot.
type file struct {
	examples int
	keys     []uint64
	// keyEnds starts with 0, and then has where each sparse slot of each example ends in keys.
	keyEnds []uint32
	floats  []float32
	// hasSlot says which sparse slots occur at all.
	hasSlot []bool
	// swapped has, for each sparse slot, a field that looks like KEY:SLOT, or "".
	swapped  []string
	checksum uint64
}

func isSeparator(r rune) bool { return r == ' ' || r == '\t' || r == ',' || r == ';' || r == '\r' }

type parser struct {
	file
	options Options
	slots   map[string]int // by lower-case name; the dense ones follow the sparse
	// The values of the current line, by slot.
	lineKeys   [][]uint64
	lineFloats [][]float32
}

// parse reads plain text or gzip.
func parse(r io.Reader, options Options) (*file, error) {
	buffered := bufio.NewReaderSize(r, 1<<16)
	start, err := buffered.Peek(2)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	r = buffered
	if bytes.Equal(start, []byte{0x1f, 0x8b}) {
		r, err = gzip.NewReader(buffered)
		if err != nil {
			return nil, err
		}
	}
	return newParser(options).parseLines(transform.NewReader(r, unicode.BOMOverride(transform.Nop)))
}

func newParser(options Options) *parser {
	p := &parser{
		file:    file{keyEnds: []uint32{0}, hasSlot: make([]bool, len(options.Sparse)), swapped: make([]string, len(options.Sparse))},
		options: options, slots: map[string]int{},
		lineKeys: make([][]uint64, len(options.Sparse)), lineFloats: make([][]float32, len(options.Dense)),
	}
	for i, name := range options.slotNames() {
		p.slots[strings.ToLower(name)] = i
	}
	return p
}

func (p *parser) parseLines(r io.Reader) (*file, error) {
	lines, sum, number := bufio.NewScanner(r), xxh3.New(), 0
	lines.Buffer(make([]byte, 1<<16), maxLineBytes)
	hasLineEnd := false
	lines.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		length, line, err := bufio.ScanLines(data, atEOF)
		hasLineEnd = length > len(line)
		return length, line, err
	})
	var titleError error
	for lines.Scan() && lines.Err() == nil { // a failed read can leave half a line
		number++
		// Files that were joined may have a byte order mark on any line.
		line := strings.TrimFunc(strings.TrimPrefix(lines.Text(), "\ufeff"), isSeparator)
		if strings.Contains(line, "\r") {
			return nil, fmt.Errorf("line %d: it holds several lines that end in a bare CR; save the file with LF or CRLF", number)
		}
		if line == "" || line[0] == '#' {
			continue
		}
		_, _ = sum.WriteString(line) // a hash does not fail
		if !hasLineEnd {
			return nil, fmt.Errorf("line %d has no line end, so the file may have been cut short, after %q; if it is whole, end it with a newline", number, line[max(0, len(line)-30):])
		}
		err := p.parseLine(line)
		if err != nil {
			err = fmt.Errorf("line %d: %w%s", number, err, p.adviceOnOrder(line))
		}
		if err != nil && (p.examples > 0 || titleError != nil || p.namesASlot(line)) {
			return nil, err
		} else if err != nil {
			titleError = err
		}
	}
	switch err := lines.Err(); {
	case errors.Is(err, bufio.ErrTooLong):
		return nil, fmt.Errorf("line %d is longer than the limit of %d bytes", number+1, maxLineBytes)
	case err != nil:
		return nil, fmt.Errorf("after line %d: %w", number, err)
	case p.examples == 0 && titleError != nil:
		return nil, titleError
	}
	p.checksum = sum.Sum64()
	return &p.file, nil
}

// adviceOnOrder explains a bad line if more of its fields end with a slot than start with one.
func (p *parser) adviceOnOrder(line string) string {
	example, surplus := "", 0
	for field := range strings.FieldsFuncSeq(line, isSeparator) {
		_, value, isKnown := p.splitField(field)
		_, endsWithASlot := p.slots[strings.ToLower(value)]
		if endsWithASlot && !isKnown {
			example, surplus = cmp.Or(example, field), surplus+1
		} else if isKnown && !endsWithASlot {
			surplus--
		}
	}
	if surplus <= 0 {
		return ""
	}
	return adviseSwap(example)
}

func adviseSwap(field string) string {
	if field == "" {
		return ""
	}
	return fmt.Sprintf("; fields such as %.60q seem to be KEY:SLOT, and must be SLOT:KEY", field)
}

// noteIfSwapped keeps a field that was passed over, in case the slot that it ends with never occurs.
func (p *parser) noteIfSwapped(field, value string) {
	if p.examples > 0 { // a file is written in one order throughout
		return
	}
	slot, isKnown := p.slots[strings.ToLower(value)]
	if isKnown && slot < len(p.swapped) {
		p.swapped[slot] = field
	}
}

// namesASlot tells a bad first example from a title.
func (p *parser) namesASlot(line string) bool {
	for field := range strings.FieldsFuncSeq(line, isSeparator) {
		_, _, isKnown := p.splitField(field)
		if isKnown || p.startsWithASlot(field) {
			return true
		}
	}
	return false
}

func (p *parser) splitField(field string) (slot int, value string, isKnown bool) {
	colon := strings.LastIndexByte(field, ':')
	if colon < 0 {
		return 0, "", false
	}
	slot, isKnown = p.slots[strings.ToLower(field[:colon])]
	return slot, field[colon+1:], isKnown
}

// startsWithASlot tells a field such as SLOT:KEY:WEIGHT from one of a slot that was not asked for.
func (p *parser) startsWithASlot(field string) bool {
	name, _, hasColon := strings.Cut(field, ":")
	_, isKnown := p.slots[strings.ToLower(name)]
	return hasColon && isKnown
}

func (p *parser) parseLine(line string) error {
	for slot := range p.lineKeys {
		p.lineKeys[slot] = p.lineKeys[slot][:0]
	}
	for slot := range p.lineFloats {
		p.lineFloats[slot] = p.lineFloats[slot][:0]
	}
	hasValue := false
	for field := range strings.FieldsFuncSeq(line, isSeparator) {
		slot, value, isKnown := p.splitField(field)
		if !isKnown && (!strings.Contains(field, ":") || p.startsWithASlot(field)) {
			return fmt.Errorf("%.40q is not of the form SLOT:VALUE", field)
		} else if !isKnown {
			p.noteIfSwapped(field, value)
			continue
		}
		if err := p.addValue(slot, value); err != nil {
			return fmt.Errorf("%.60q: %w", field, err)
		}
		hasValue = true
	}
	if !hasValue {
		return fmt.Errorf("it has none of the slots, such as %q", p.options.slotNames()[0])
	}
	return p.addExample()
}

func (p *parser) addValue(slot int, text string) error {
	if slot < len(p.lineKeys) {
		key, err := strconv.ParseUint(text, 10, 64)
		if err != nil {
			return errors.New("a key is a whole number from 0 to 2^64-1")
		}
		p.lineKeys[slot], p.hasSlot[slot] = append(p.lineKeys[slot], key), true
		return nil
	}
	value, err := strconv.ParseFloat(text, 32)
	if err != nil || math.IsNaN(value) || math.IsInf(value, 0) {
		return errors.New("a dense value is a finite number")
	}
	slot -= len(p.lineKeys)
	p.lineFloats[slot] = append(p.lineFloats[slot], float32(value))
	return nil
}

func (p *parser) addExample() error {
	for i, slot := range p.options.Dense {
		if len(p.lineFloats[i]) != slot.Width {
			return fmt.Errorf("slot %q has %d values, want %d", slot.Name, len(p.lineFloats[i]), slot.Width)
		}
		p.floats = append(p.floats, p.lineFloats[i]...)
	}
	for _, keys := range p.lineKeys {
		p.keys = append(p.keys, keys...)
		p.keyEnds = append(p.keyEnds, uint32(len(p.keys)))
	}
	p.examples++
	if max(len(p.keys), p.examples) > math.MaxInt32 {
		return fmt.Errorf("a file may hold %d keys or examples; split it", math.MaxInt32)
	}
	return nil
}
