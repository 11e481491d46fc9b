package finite

import (
	"encoding/binary"
	"math/bits"
)

// blockSize is the unit in which finite values are passed over.
const blockSize = 128

// A floatType says which bit patterns of an element are not finite.
type floatType struct {
	size int // in bytes
	// An element is not finite if it has all bits of ones set, and all bits of zeros clear.
	ones, zeros uint64
	// hasInfinity means that such an element is infinite if it has no other bit but the sign.
	hasInfinity bool
	test        wordTest
}

// floatTypes goes by the names of safetensors. F4 and F6 have only finite values.
var floatTypes = map[string]*floatType{
	"F64":         newFloatType(8, 0x7ff<<52, 0, true),
	"F32":         newFloatType(4, 0xff<<23, 0, true),
	"C64":         newFloatType(4, 0xff<<23, 0, true),
	"BF16":        newFloatType(2, 0xff<<7, 0, true),
	"F16":         newFloatType(2, 0x1f<<10, 0, true),
	"F8_E5M2":     newFloatType(1, 0x7c, 0, true),
	"F8_E4M3":     newFloatType(1, 0x7f, 0, false),
	"F8_E8M0":     newFloatType(1, 0xff, 0, false),
	"F8_E5M2FNUZ": newFloatType(1, 0x80, 0x7f, false),
	"F8_E4M3FNUZ": newFloatType(1, 0x80, 0x7f, false),
}

// A wordTest tests all elements of a 64-bit word at once. Once flip has turned the bits that
// must be clear, adding carry to those in mask overflows into an element's sign only if all are set.
// The assembly relies on the order of the fields.
type wordTest struct {
	flip, mask, carry uint64
	// anySign is signs, or 0 if the sign must be set too.
	anySign, signs uint64
}

func newFloatType(size int, ones, zeros uint64, hasInfinity bool) *floatType {
	t := &floatType{size: size, ones: ones, zeros: zeros, hasInfinity: hasInfinity}
	repeat := func(element uint64) (word uint64) {
		for shift := 0; shift < 64; shift += 8 * size {
			word |= element << shift
		}
		return word
	}
	mask := (ones | zeros) &^ t.sign()
	t.test = wordTest{
		flip: repeat(zeros), mask: repeat(mask), carry: repeat(1 << bits.TrailingZeros64(mask)),
		anySign: repeat(t.sign() &^ ones), signs: repeat(t.sign()),
	}
	return t
}

func (t *floatType) sign() uint64 { return 1 << (8*t.size - 1) }

// skipFiniteWords is skipFinite without vector instructions.
func skipFiniteWords(data []byte, t *wordTest) (skipped int) {
	flip, mask, carry, anySign := t.flip, t.mask, t.carry, t.anySign
	test := func(bytes []byte) uint64 {
		word := binary.LittleEndian.Uint64(bytes)
		return ((word^flip)&mask + carry) & (word | anySign)
	}
	for ; len(data)-skipped >= blockSize; skipped += blockSize {
		var found uint64
		for rest := data[skipped:][:blockSize]; len(rest) >= 32; rest = rest[32:] {
			found |= test(rest) | test(rest[8:]) | test(rest[16:]) | test(rest[24:])
		}
		if found&t.signs != 0 {
			break
		}
	}
	return skipped
}

type class int

const (
	zero class = iota
	ordinary
	infinite
	notANumber
)

// classify takes the first element of data.
func (t *floatType) classify(data []byte) class {
	var element uint64
	switch t.size {
	case 1:
		element = uint64(data[0])
	case 2:
		element = uint64(binary.LittleEndian.Uint16(data))
	case 4:
		element = uint64(binary.LittleEndian.Uint32(data))
	default:
		element = binary.LittleEndian.Uint64(data)
	}
	magnitude := element &^ t.sign()
	switch {
	case t.hasInfinity && magnitude == t.ones:
		return infinite
	case element&(t.ones|t.zeros) == t.ones:
		return notANumber
	case magnitude == 0:
		return zero
	}
	return ordinary
}
