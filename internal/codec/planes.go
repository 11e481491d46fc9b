package codec

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/klauspost/compress/huff0"
)

// maxWidth is the widest record that is split into planes.
const maxWidth = 512

// encodePlanes encodes block as records of width bytes: the width, one section
// for each byte position, and the bytes that do not make up a whole record.
func (e *encoder) encodePlanes(block []byte, width int) []byte {
	whole := len(block) - len(block)%width
	out := binary.AppendUvarint(e.planesOut[:0], uint64(width))
	for _, plane := range e.split(block[:whole], width) {
		how, payload := e.encodePlane(plane)
		out = appendSection(out, how, payload)
	}
	e.planesOut = append(out, block[whole:]...)
	return e.planesOut
}

func (e *encoder) encodePlane(plane []byte) (method, []byte) {
	if isNoise(plane) {
		return methodRaw, plane
	}
	coded, _, err := huff0.Compress4X(plane, &e.huffman)
	switch {
	case err == nil:
		return methodHuffman, coded
	case errors.Is(err, huff0.ErrUseRLE):
		return methodRepeat, plane[:1]
	}
	return methodRaw, plane
}

func (d *decoder) decodePlanes(block, src []byte) error {
	width, n := binary.Uvarint(src)
	if n <= 0 || width < 2 || width > uint64(min(maxWidth, len(block))) {
		return fmt.Errorf("invalid record width %d", width)
	}
	src = src[n:]
	whole := len(block) - len(block)%int(width)
	planes := d.emptyPlanes(whole, int(width))
	for i := range planes {
		how, payload, rest, err := cutSection(src)
		if err != nil {
			return err
		}
		planes[i], err = d.decodePlane(planes[i], how, payload)
		if err != nil {
			return err
		}
		src = rest
	}
	d.join(block[:whole], planes)
	return fill(block[whole:], src)
}

// decodePlane returns a plane as long as buf: buf itself, or the payload if raw.
func (d *decoder) decodePlane(buf []byte, how method, payload []byte) ([]byte, error) {
	switch how {
	case methodRaw:
		if len(payload) != len(buf) {
			return nil, errLength
		}
		return payload, nil
	case methodRepeat:
		if len(payload) != 1 {
			return nil, errLength
		}
		for done := copy(buf, payload); done < len(buf); {
			done += copy(buf[done:], buf[:done])
		}
		return buf, nil
	case methodHuffman:
		table, streams, err := huff0.ReadTable(payload, &d.huffman)
		if err != nil {
			return nil, err
		}
		decoded, err := table.Decoder().Decompress4X(buf[:0:len(buf)], streams)
		if err != nil {
			return nil, err
		}
		return buf, fill(buf, decoded)
	}
	return nil, fmt.Errorf("unknown plane method %d", how)
}
