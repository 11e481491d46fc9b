package infile

import (
	"errors"
	"io"

	"golang.org/x/text/transform"
)

// Latin1Bytes turns UTF-8 text into one byte for each character. Reading fails
// at a character above U+00FF.
func Latin1Bytes(text io.Reader) io.Reader { return transform.NewReader(text, latin1Encoder{}) }

// latin1Encoder does what charmap.ISO8859_1 does, several times faster. All the
// array data of a protocol 2 pickle passes through it.
type latin1Encoder struct{ transform.NopResetter }

func (latin1Encoder) Transform(dst, src []byte, atEOF bool) (written, read int, err error) {
	for ; read < len(src); written++ {
		switch lead := src[read]; {
		case written == len(dst):
			return written, read, transform.ErrShortDst
		case lead < 0x80:
			dst[written] = lead
			read++
		case read+1 == len(src) && !atEOF:
			return written, read, transform.ErrShortSrc
		case read+1 < len(src) && lead&0xfe == 0xc2 && src[read+1]&0xc0 == 0x80:
			dst[written] = lead<<6 | src[read+1]&0x3f
			read += 2
		default:
			return written, read, errors.New("a character is not Latin-1")
		}
	}
	return written, read, nil
}
