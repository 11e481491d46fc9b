package criteo

import (
	"bufio"
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

var rowShape = fmt.Sprintf("a label, %d counts and %d categories, separated by tabs or commas, on a line that ends in LF or CRLF", Counts, Slots)

// Read reads a file of Criteo rows.
func Read(path string) ([]Example, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	examples, err := parse(transform.NewReader(file, unicode.BOMOverride(transform.Nop)))
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return examples, nil
}

// parse skips blank rows, and any title above the first example.
func parse(r io.Reader) ([]Example, error) {
	buffered := bufio.NewReaderSize(r, 1<<16)
	start, err := buffered.Peek(buffered.Size())
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if slices.Contains(start, 0) {
		return nil, errors.New("the file is not plain text; unpack it, or save it as CSV in UTF-8")
	}
	rows := csv.NewReader(buffered)
	rows.Comma = slices.MaxFunc([]rune{'\t', ',', ';', '|'}, func(a, b rune) int {
		return strings.Count(string(start), string(a)) - strings.Count(string(start), string(b))
	})
	rows.FieldsPerRecord, rows.LazyQuotes, rows.ReuseRecord = -1, true, true

	var examples []Example
	var title string
	columns := usualColumns()
	for {
		fields, err := rows.Read()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		for i := range fields {
			fields[i] = strings.TrimSpace(fields[i])
		}
		switch {
		case isBlank(fields):
		case len(examples) == 0 && !slices.ContainsFunc(fields, isNumber):
			title = cmp.Or(title, fields[0])
			if slices.ContainsFunc(fields, featureName.MatchString) {
				columns, err = findColumns(fields)
			}
		default:
			var e Example
			e, err = columns.parse(fields)
			examples = append(examples, e)
		}
		if err != nil {
			line, _ := rows.FieldPos(0)
			return nil, fmt.Errorf("line %d: %w", line, err)
		}
	}
	if len(examples) == 0 {
		return nil, fmt.Errorf("no line is %s; the file starts with %.40q", rowShape, title)
	}
	return examples, nil
}

func isBlank(fields []string) bool {
	return !slices.ContainsFunc(fields, func(field string) bool { return field != "" })
}

func isNumber(field string) bool {
	_, err := strconv.ParseFloat(field, 64)
	return err == nil
}

// A layout says which field of a row holds the label, each count and each category.
type layout struct {
	fields [numColumns]int
	width  int
}

func usualColumns() layout {
	l := layout{width: numColumns}
	for i := range l.fields {
		l.fields[i] = i
	}
	return l
}

// The names that copies of the data set use: Label, I1 and C1, or int_0 and cat_0, and so on.
var (
	labelName   = regexp.MustCompile(`(?i)^(label|click|clicked|target)$`)
	featureName = regexp.MustCompile(`(?i)^(?:(i|int|integer_feature)|c|cat|categorical_feature)[_ ]?(\d\d?)$`)
)

// findColumns takes the columns in any order, and passes over others, such as Id.
func findColumns(header []string) (layout, error) {
	var labels []int
	counts, categories := map[int][]int{}, map[int][]int{} // the fields, by the number in their name
	l := layout{}
	for field, name := range header {
		if name != "" {
			l.width = field + 1
		}
		if labelName.MatchString(name) {
			labels = append(labels, field)
		} else if match := featureName.FindStringSubmatch(name); match != nil {
			number, _ := strconv.Atoi(match[2]) // digits
			group := counts
			if match[1] == "" {
				group = categories
			}
			group[number] = append(group[number], field)
		}
	}

	first := 1
	if counts[0] != nil {
		first = 0
	}
	for i := range l.fields {
		name, fields := "Label", labels
		if number := first + i - 1; i > Counts {
			name, fields = fmt.Sprint("C", number-Counts), categories[number-Counts]
		} else if i > 0 {
			name, fields = fmt.Sprint("I", number), counts[number]
		}
		if len(fields) != 1 {
			return l, fmt.Errorf("the header has %d columns for %s, want one each for Label, I1 to I%d and C1 to C%d", len(fields), name, Counts, Slots)
		}
		l.fields[i] = fields[0]
	}
	return l, nil
}

func (l layout) parse(row []string) (Example, error) {
	var e Example
	if len(row) < l.width || !isBlank(row[l.width:]) {
		return e, fmt.Errorf("%d columns, want %d: %s; other columns need a header", len(row), l.width, rowShape)
	}
	label, err := strconv.ParseFloat(row[l.fields[0]], 32)
	if err != nil || label != 0 && label != 1 {
		return e, fmt.Errorf("the label is %.20q, want 0 or 1", row[l.fields[0]])
	}
	e.Click = float32(label)
	for i, field := range l.fields[1 : 1+Counts] {
		if row[field] == "" {
			continue
		}
		// Data frames write 3 as 3.0. Any other point may be a thousands separator.
		count, err := strconv.ParseInt(strings.TrimSuffix(row[field], ".0"), 10, 64)
		if err != nil {
			return e, fmt.Errorf("column %d is %.20q, want a whole number in plain digits, or nothing", field+1, row[field])
		}
		e.Counts[i] = float32(math.Log1p(float64(max(count, 0))))
	}
	for slot, field := range l.fields[1+Counts:] {
		e.Keys[slot] = keyOf(slot, row[field])
	}
	return e, nil
}
