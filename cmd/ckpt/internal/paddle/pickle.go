package paddle

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"math/big"
	"math/bits"
	"slices"
)

// This is a pickle reader of our own because no Go library fits. og-rek lacks
// the BUILD instruction, which every NumPy array uses. gopickle allocates
// whatever a length field asks for. Both hold all array data in memory.

const (
	// maxInstructions bounds time and memory. An array takes about 25.
	maxInstructions = 4_000_000
	// maxText bounds a string that is read; array data is only located.
	maxText = 64 << 10
)

// Python's values, besides nil, bool, int64, *big.Int and float64.
type (
	pyText  span // str, or the bytes of Python 2, which pickles spell alike
	pyBytes span
	pyTuple []any
	pyList  struct{ items []any }
	pyDict  struct{ items []any } // keys and values in turn
	// A pyGlobal is the name of a class or function. Nothing is ever imported.
	pyGlobal string
)

// An unpickler runs the instructions that Python emits for plain data in
// protocols 2 to 4. Calls are matched against a fixed list, in numpy.go.
type unpickler struct {
	*cursor
	stack []any
	marks []int // heights of the stack
	memo  map[uint64]any
	// encoded remembers decoded strings, so that each is scanned once.
	encoded map[pyText]pyBytes
	// textLeft is how many more bytes of strings and names may be held.
	textLeft int64
}

// LooksLikePickle reports whether head starts a pickle of protocol 2 or later.
func LooksLikePickle(head []byte) bool {
	return len(head) >= 2 && head[0] == 0x80 && head[1] >= 2 && head[1] <= 5
}

func newUnpickler(file io.ReaderAt, size int64) *unpickler {
	return &unpickler{
		cursor:   newCursor(file, size),
		memo:     map[uint64]any{},
		encoded:  map[pyText]pyBytes{},
		textLeft: 64 << 20,
	}
}

// load returns the one object in the file.
func (u *unpickler) load() (any, error) {
	const proto, stop = 0x80, '.'
	opcode, version := u.uint(1), u.uint(1)
	if opcode != proto || version < 2 || version > 4 {
		return nil, errors.New("not a pickle of protocol 2, 3 or 4")
	}
	for range maxInstructions {
		start := u.offset
		opcode := byte(u.uint(1))
		if opcode != stop {
			u.execute(opcode)
		} else if len(u.stack) != 1 || len(u.marks) > 0 {
			u.failf("it does not hold exactly one object")
		} else if u.offset < u.size {
			u.failf("%d bytes follow its end", u.size-u.offset)
		} else {
			return u.stack[0], nil
		}
		if u.err != nil {
			return nil, fmt.Errorf("pickle, at offset %d: %w", start, u.err)
		}
	}
	return nil, fmt.Errorf("the pickle has more than the limit of %d instructions", maxInstructions)
}

// execute runs one instruction. The comments give the names in Python's pickletools.
func (u *unpickler) execute(opcode byte) {
	value, ok := u.literal(opcode)
	if ok {
		u.push(value)
		return
	}
	switch opcode {
	case 0x95: // FRAME
		u.uint(8)
	case '(': // MARK
		u.marks = append(u.marks, len(u.stack))
	case 't': // TUPLE
		u.push(pyTuple(u.popToMark()))
	case 0x85, 0x86, 0x87: // TUPLE1, TUPLE2, TUPLE3
		u.push(pyTuple(u.pop(int(opcode) - 0x84)))
	case 'a': // APPEND
		u.appendItems(u.pop(1))
	case 'e': // APPENDS
		u.appendItems(u.popToMark())
	case 's': // SETITEM
		u.setItems(u.pop(2))
	case 'u': // SETITEMS
		u.setItems(u.popToMark())
	case 'q': // BINPUT
		u.memo[u.uint(1)] = u.top()
	case 'r': // LONG_BINPUT
		u.memo[u.uint(4)] = u.top()
	case 0x94: // MEMOIZE
		u.memo[uint64(len(u.memo))] = u.top()
	case 'h': // BINGET
		u.recall(u.uint(1))
	case 'j': // LONG_BINGET
		u.recall(u.uint(4))
	case 'c': // GLOBAL
		u.push(u.global(u.line(), u.line()))
	case 0x93: // STACK_GLOBAL
		names := u.pop(2)
		u.push(u.global(u.text(names[0]), u.text(names[1])))
	case 'R': // REDUCE
		call := u.pop(2)
		u.push(u.call(as[pyGlobal](u, call[0]), as[pyTuple](u, call[1])))
	case 'b': // BUILD
		state := u.pop(1)[0]
		u.setState(u.top(), state)
	default:
		u.failf("unsupported instruction %#02x", opcode)
	}
}

// literal reads the value of an instruction that only pushes one.
func (u *unpickler) literal(opcode byte) (value any, ok bool) {
	switch opcode {
	case 'N': // NONE
		return nil, true
	case 0x88, 0x89: // NEWTRUE, NEWFALSE
		return opcode == 0x88, true
	case 'K': // BININT1
		return int64(u.uint(1)), true
	case 'M': // BININT2
		return int64(u.uint(2)), true
	case 'J': // BININT
		return int64(int32(u.uint(4))), true
	case 0x8a: // LONG1
		return u.long(int(u.uint(1))), true
	case 'G': // BINFLOAT, the one big-endian field
		return math.Float64frombits(bits.ReverseBytes64(u.uint(8))), true
	case 0x8c, 'U': // SHORT_BINUNICODE, SHORT_BINSTRING
		return pyText(u.skip(u.uint(1))), true
	case 'X', 'T': // BINUNICODE, BINSTRING
		return pyText(u.skip(u.uint(4))), true
	case 0x8d: // BINUNICODE8
		return pyText(u.skip(u.uint(8))), true
	case 'C': // SHORT_BINBYTES
		return pyBytes(u.skip(u.uint(1))), true
	case 'B': // BINBYTES
		return pyBytes(u.skip(u.uint(4))), true
	case 0x8e: // BINBYTES8
		return pyBytes(u.skip(u.uint(8))), true
	case ')': // EMPTY_TUPLE
		return pyTuple{}, true
	case ']': // EMPTY_LIST
		return &pyList{}, true
	case '}': // EMPTY_DICT
		return &pyDict{}, true
	}
	return nil, false
}

// long reads a little-endian two's-complement integer of the given size.
func (u *unpickler) long(size int) any {
	u.spendText(int64(size))
	digits := make([]byte, size, size+8)
	u.read(digits)
	negative := size > 0 && digits[size-1] >= 0x80
	if size <= 8 {
		unused := 64 - 8*size
		return int64(binary.LittleEndian.Uint64(digits[:8])) << unused >> unused
	}
	slices.Reverse(digits)
	n := new(big.Int).SetBytes(digits)
	if negative {
		n.Sub(n, new(big.Int).Lsh(big.NewInt(1), uint(8*size)))
	}
	return n
}

func (u *unpickler) push(value any) { u.stack = append(u.stack, value) }

// pop removes n values and returns them in the order they were pushed.
func (u *unpickler) pop(n int) []any {
	floor := 0
	if len(u.marks) > 0 {
		floor = u.marks[len(u.marks)-1]
	}
	values := make([]any, n)
	if len(u.stack)-n < floor {
		u.failf("an instruction lacks its operands")
		return values
	}
	copy(values, u.stack[len(u.stack)-n:])
	u.stack = u.stack[:len(u.stack)-n]
	return values
}

func (u *unpickler) top() any {
	value := u.pop(1)[0]
	u.push(value)
	return value
}

func (u *unpickler) popToMark() []any {
	if len(u.marks) == 0 {
		u.failf("an instruction lacks its mark")
		return nil
	}
	values := u.pop(len(u.stack) - u.marks[len(u.marks)-1])
	u.marks = u.marks[:len(u.marks)-1]
	return values
}

func (u *unpickler) recall(index uint64) {
	value, ok := u.memo[index]
	if !ok {
		u.failf("object %d is used before it is defined", index)
	}
	u.push(value)
}

func (u *unpickler) appendItems(items []any) {
	if list := as[*pyList](u, u.top()); list != nil {
		list.items = append(list.items, items...)
	}
}

func (u *unpickler) setItems(items []any) {
	if len(items)%2 != 0 {
		u.failf("a dictionary key lacks its value")
	} else if dict := as[*pyDict](u, u.top()); dict != nil {
		dict.items = append(dict.items, items...)
	}
}

// text reads a string from the file.
func (u *unpickler) text(value any) string {
	s := as[pyText](u, value)
	if s.stored > maxText {
		u.failf("a string has %d bytes; the limit is %d", s.stored, maxText)
	}
	u.spendText(s.stored)
	if u.err != nil || s.stored == 0 {
		return ""
	}
	buf := make([]byte, s.stored)
	if n, err := u.file.ReadAt(buf, s.offset); n < len(buf) {
		u.fail(err)
	}
	return string(buf)
}

// spendText keeps a pickle from multiplying one string by referring to it often.
func (u *unpickler) spendText(size int64) {
	u.textLeft -= size
	if u.textLeft < 0 {
		u.failf("names and strings add up to more than the limit of 64 MiB")
	}
}

// as returns value as a T, or fails u and returns the zero T.
func as[T any](u *unpickler, value any) T {
	typed, ok := value.(T)
	if !ok {
		u.failf("found %s where %s belongs", describe(value), describe(typed))
	}
	return typed
}

func describe(value any) string {
	switch value.(type) {
	case nil:
		return "None"
	case bool:
		return "a boolean"
	case int64:
		return "an integer"
	case *big.Int:
		return "a huge integer"
	case float64:
		return "a float"
	case pyText:
		return "a string"
	case pyBytes:
		return "bytes"
	case pyTuple:
		return "a tuple"
	case *pyList:
		return "a list"
	case *pyDict:
		return "a dictionary"
	case *pyDType:
		return "a dtype"
	case *pyArray:
		return "an array"
	}
	return "a class or function"
}
