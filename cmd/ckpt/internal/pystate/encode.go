package pystate

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// Encode returns the document of a state, and its tensors, each named after its first path.
func Encode(state *Dict) (document []byte, tensors []*Tensor) {
	e := &encoder{named: map[*Tensor]bool{}, uses: map[string]int{"__metadata__": 1}, format: 1}
	e.out = append(e.out, `{"state":`...)
	e.value(state)
	e.fields([]Entry{
		{"format", e.format}, {"replicated", &List{}}, {"objects", &Dict{}},
		{"optimizers", &e.optimizers}, {"extras", &Dict{}}, {"generators", nil},
	})
	return e.out, e.tensors
}

type encoder struct {
	out     []byte
	path    []any
	tensors []*Tensor
	named   map[*Tensor]bool
	uses    map[string]int // of each name

	format     int64
	optimizers Dict
}

func (e *encoder) value(value any) {
	switch value := value.(type) {
	case *Dict:
		e.noteOptimizer(value)
		e.dict(value)
	case *List:
		e.list(value)
	case *Tensor:
		e.tensor(value)
	case Scalar:
		e.tagged(value.Tag, func() { e.value(value.Value) }, nil)
	case float64:
		e.float(value)
	default:
		text, _ := json.Marshal(value) // the tree has only values that JSON takes
		e.out = append(e.out, text...)
	}
}

func (e *encoder) child(key, value any) {
	e.path = append(e.path, key)
	e.value(value)
	e.path = e.path[:len(e.path)-1]
}

// float writes what Python reads as a float, and not as an integer.
func (e *encoder) float(value float64) {
	text := strconv.FormatFloat(value, 'g', -1, 64)
	if math.IsNaN(value) || math.IsInf(value, 0) {
		e.value(Scalar{"$float", strings.ToLower(strings.TrimPrefix(text, "+"))})
		return
	}
	if !strings.ContainsAny(text, ".e") {
		text += ".0"
	}
	e.out = append(e.out, text...)
}

func (e *encoder) tagged(tag string, contents func(), fields []Entry) {
	e.out = append(e.out, `{"`+tag+`":`...)
	contents()
	e.fields(fields)
}

// fields ends an object that has a first field already.
func (e *encoder) fields(fields []Entry) {
	for _, field := range fields {
		e.out = fmt.Appendf(e.out, ",%q:", field.Key)
		e.value(field.Value)
	}
	e.out = append(e.out, '}')
}

func (e *encoder) each(opening, closing byte, count int, item func(i int)) {
	e.out = append(e.out, opening)
	for i := range count {
		if i > 0 {
			e.out = append(e.out, ',')
		}
		item(i)
	}
	e.out = append(e.out, closing)
}

func (e *encoder) list(l *List) {
	items := func() { e.each('[', ']', len(l.Items), func(i int) { e.child(i, l.Items[i]) }) }
	if l.Tag == "" {
		items()
	} else {
		e.tagged(l.Tag, items, l.Fields)
	}
}

func (e *encoder) dict(d *Dict) {
	pair := func(entry Entry, separator byte) {
		e.value(entry.Key)
		e.out = append(e.out, separator)
		e.child(entry.Key, entry.Value)
	}
	tag := d.Tag
	if tag == "" && slices.ContainsFunc(d.Entries, hasUnusualKey) {
		tag = "$dict"
	}
	if tag == "" {
		e.each('{', '}', len(d.Entries), func(i int) { pair(d.Entries[i], ':') })
		return
	}
	e.tagged(tag, func() {
		e.each('[', ']', len(d.Entries), func(i int) { e.each('[', ']', 1, func(int) { pair(d.Entries[i], ',') }) })
	}, d.Fields)
}

func hasUnusualKey(entry Entry) bool {
	text, isText := entry.Key.(string)
	return !isText || strings.HasPrefix(text, "$")
}

func (e *encoder) tensor(t *Tensor) {
	if !e.named[t] {
		t.Name = e.newName(Path(e.path))
		e.named[t], e.tensors = true, append(e.tensors, t)
	}
	var fields []Entry
	if t.Packed != "" {
		fields = append(fields, Entry{"dtype", t.Packed})
	}
	if t.Device != "" {
		fields = append(fields, Entry{"device", t.Device})
	}
	tag := "$tensor"
	if t.IsNumPy {
		tag = "$array"
	}
	e.tagged(tag, func() { e.value(t.Name) }, fields)
}

// newName tells apart paths that are spelled alike.
func (e *encoder) newName(path string) string {
	name := path
	for e.uses[name] > 0 {
		e.uses[path]++
		name = fmt.Sprintf("%s#%d", path, e.uses[path])
	}
	e.uses[name] = 1
	return name
}
