package pickle

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/big"
	"math/bits"
	"slices"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
)

// ErrForeignObject is matched by the error for a name that Options.Allows refuses.
var ErrForeignObject = errors.New("only NumPy arrays and plain data are read")

// maxIntegerBytes is below the 4,300 digits that Python reads.
const maxIntegerBytes = 1024

// Options say what a pickle may hold.
type Options struct {
	// Instructions bounds time and memory. An array takes about 25.
	Instructions int
	// String bounds one string that is read, and Text all strings and names together.
	// Array data is only located.
	String, Text int64
	// Allows, if set, is asked about each name that the Reader does not know.
	Allows func(Global) bool
}

// A Reader runs the instructions that Python emits in protocols 2 to 5.
type Reader struct {
	*infile.Cursor
	// Persistent lists the persistent IDs that Load has met, in order.
	Persistent []*Persistent

	opts  Options
	stack []any
	marks []int // heights of the stack
	memo  map[uint64]any
	// strings and encoded remember what has been read and scanned, so that each is done once.
	strings map[Text]string
	encoded map[Text]Bytes
	// textLeft is how many more bytes of strings and names may be held.
	textLeft int64
}

// Starts reports whether head starts a pickle of protocol 2 to 5.
func Starts(head []byte) bool {
	return len(head) >= 2 && head[0] == 0x80 && head[1] >= 2 && head[1] <= 5
}

// NewReader reads from where the cursor stands.
func NewReader(cursor *infile.Cursor, opts Options) *Reader {
	return &Reader{Cursor: cursor, opts: opts, strings: map[Text]string{}, encoded: map[Text]Bytes{}, textLeft: opts.Text}
}

// LoadOnly is Load for a file that holds nothing else.
func (r *Reader) LoadOnly() (any, error) {
	value, err := r.Load()
	if err == nil && r.Offset < r.Size {
		return nil, fmt.Errorf("pickle: %d bytes follow its end", r.Size-r.Offset)
	}
	return value, err
}

// Load returns the object of the next pickle.
func (r *Reader) Load() (any, error) {
	const stop = '.'
	var head [2]byte
	r.Read(head[:])
	if r.Err != nil {
		return nil, fmt.Errorf("not a pickle: %w", r.Err)
	}
	if !Starts(head[:]) {
		return nil, errors.New("not a pickle of protocol 2 to 5")
	}
	r.stack, r.marks, r.memo = nil, nil, map[uint64]any{}
	for range r.opts.Instructions {
		start := r.Offset
		opcode := byte(r.Uint(1))
		if opcode != stop {
			r.execute(opcode)
		} else if len(r.stack) != 1 || len(r.marks) > 0 {
			r.Failf("it does not hold exactly one object")
		} else {
			r.memo = nil
			return r.stack[0], nil
		}
		if r.Err != nil {
			return nil, fmt.Errorf("pickle, at offset %d: %w", start, r.Err)
		}
	}
	return nil, fmt.Errorf("the pickle has more than the limit of %d instructions", r.opts.Instructions)
}

// execute runs one instruction. The comments give the names in Python's pickletools.
func (r *Reader) execute(opcode byte) {
	value, ok := r.literal(opcode)
	if ok {
		r.push(value)
		return
	}
	switch opcode {
	case 0x95: // FRAME
		r.Uint(8)
	case '(': // MARK
		r.marks = append(r.marks, len(r.stack))
	case 't': // TUPLE
		r.push(Tuple(r.popToMark()))
	case 0x85, 0x86, 0x87: // TUPLE1, TUPLE2, TUPLE3
		r.push(Tuple(r.pop(int(opcode) - 0x84)))
	case 'a': // APPEND
		r.appendItems(r.pop(1))
	case 'e': // APPENDS
		r.appendItems(r.popToMark())
	case 's': // SETITEM
		r.setItems(r.pop(2))
	case 'u': // SETITEMS
		r.setItems(r.popToMark())
	case 'q': // BINPUT
		r.memo[r.Uint(1)] = r.top()
	case 'r': // LONG_BINPUT
		r.memo[r.Uint(4)] = r.top()
	case 0x94: // MEMOIZE
		r.memo[uint64(len(r.memo))] = r.top()
	case 'h': // BINGET
		r.recall(r.Uint(1))
	case 'j': // LONG_BINGET
		r.recall(r.Uint(4))
	case 'c': // GLOBAL
		r.push(r.global(r.Line(), r.Line()))
	case 0x93: // STACK_GLOBAL
		names := r.pop(2)
		r.push(r.global(r.String(names[0]), r.String(names[1])))
	case 'R', 0x81: // REDUCE, NEWOBJ
		call := r.pop(2)
		r.push(r.call(call[0], As[Tuple](r, call[1])))
	case 0x92: // NEWOBJ_EX
		call := r.pop(3)
		r.push(&Object{Class: classOf(call[0]), Args: call[1:]})
	case 0x90: // ADDITEMS
		r.appendItems(r.popToMark())
	case 0x91: // FROZENSET
		r.push(&Object{Class: "builtins.frozenset", Items: r.popToMark()})
	case 'Q': // BINPERSID
		id := &Persistent{r.pop(1)[0]}
		r.Persistent = append(r.Persistent, id)
		r.push(id)
	case '0': // POP
		r.pop(1)
	case '1': // POP_MARK
		r.popToMark()
	case 'b': // BUILD
		state := r.pop(1)[0]
		r.setState(r.top(), state)
	default:
		r.Failf("unsupported instruction %#02x", opcode)
	}
}

// literal reads the value of an instruction that only pushes one.
func (r *Reader) literal(opcode byte) (value any, ok bool) {
	switch opcode {
	case 'N': // NONE
		return nil, true
	case 0x88, 0x89: // NEWTRUE, NEWFALSE
		return opcode == 0x88, true
	case 'K': // BININT1
		return int64(r.Uint(1)), true
	case 'M': // BININT2
		return int64(r.Uint(2)), true
	case 'J': // BININT
		return int64(int32(r.Uint(4))), true
	case 0x8a: // LONG1
		return r.long(int(r.Uint(1))), true
	case 0x8b: // LONG4
		return r.long(int(r.Uint(4))), true
	case 'G': // BINFLOAT, the one big-endian field
		return math.Float64frombits(bits.ReverseBytes64(r.Uint(8))), true
	case 0x8c, 'U': // SHORT_BINUNICODE, SHORT_BINSTRING
		return Text(r.Skip(r.Uint(1))), true
	case 'X', 'T': // BINUNICODE, BINSTRING
		return Text(r.Skip(r.Uint(4))), true
	case 0x8d: // BINUNICODE8
		return Text(r.Skip(r.Uint(8))), true
	case 'C': // SHORT_BINBYTES
		return Bytes(r.Skip(r.Uint(1))), true
	case 'B': // BINBYTES
		return Bytes(r.Skip(r.Uint(4))), true
	case 0x8e: // BINBYTES8
		return Bytes(r.Skip(r.Uint(8))), true
	case 0x96: // BYTEARRAY8
		return &Object{Class: "builtins.bytearray", Args: Tuple{Bytes(r.Skip(r.Uint(8)))}}, true
	case 0x8f: // EMPTY_SET
		return &Object{Class: "builtins.set"}, true
	case ')': // EMPTY_TUPLE
		return Tuple{}, true
	case ']': // EMPTY_LIST
		return &List{}, true
	case '}': // EMPTY_DICT
		return &Dict{}, true
	}
	return nil, false
}

// long reads a little-endian two's-complement integer of the given size.
func (r *Reader) long(size int) any {
	if size > maxIntegerBytes {
		r.Failf("an integer has %d bytes; the limit is %d", size, maxIntegerBytes)
		return nil
	}
	r.Spend(int64(size))
	digits := make([]byte, size, size+8)
	r.Read(digits)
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

func (r *Reader) push(value any) { r.stack = append(r.stack, value) }

// pop removes n values and returns them in the order they were pushed.
func (r *Reader) pop(n int) []any {
	floor := 0
	if len(r.marks) > 0 {
		floor = r.marks[len(r.marks)-1]
	}
	values := make([]any, n)
	if len(r.stack)-n < floor {
		r.Failf("an instruction lacks its operands")
		return values
	}
	copy(values, r.stack[len(r.stack)-n:])
	r.stack = r.stack[:len(r.stack)-n]
	return values
}

func (r *Reader) top() any {
	value := r.pop(1)[0]
	r.push(value)
	return value
}

func (r *Reader) popToMark() []any {
	if len(r.marks) == 0 {
		r.Failf("an instruction lacks its mark")
		return nil
	}
	values := r.pop(len(r.stack) - r.marks[len(r.marks)-1])
	r.marks = r.marks[:len(r.marks)-1]
	return values
}

func (r *Reader) recall(index uint64) {
	value, ok := r.memo[index]
	if !ok {
		r.Failf("object %d is used before it is defined", index)
	}
	r.push(value)
}

func (r *Reader) appendItems(items []any) {
	if object, ok := r.top().(*Object); ok {
		object.Items = append(object.Items, items...)
	} else if list := As[*List](r, r.top()); list != nil {
		list.Items = append(list.Items, items...)
	}
}

func (r *Reader) setItems(items []any) {
	if len(items)%2 != 0 {
		r.Failf("a dictionary key lacks its value")
	} else if object, ok := r.top().(*Object); ok {
		object.Entries = append(object.Entries, items...)
	} else if dict := As[*Dict](r, r.top()); dict != nil {
		dict.Items = append(dict.Items, items...)
	}
}
