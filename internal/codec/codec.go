// Package codec compresses one chunk of a checkpoint file, losslessly and
// without being told what it holds.
//
// The mantissas of trained weights are noise and never repeat, so a general
// compressor gains nothing on them. Their exponents take few values. The codec
// therefore looks for fixed-width records, splits them into one plane per byte
// position, and entropy-codes the planes that are not noise. Anything else goes
// to zstd. docs/reference/format.md specifies the encoding.
package codec

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/klauspost/compress/huff0"
	"github.com/klauspost/compress/zstd"

	"github.com/ckpt/ckpt/internal/mem"
)

// blockSize is how much of a chunk is encoded at a time. A block and its planes
// fit in the L2 cache, and a chunk that spans unlike tensors adapts to each.
const blockSize = 256 << 10

// A method says how a section, which is a block or a plane, is encoded.
type method byte

const (
	methodRaw     method = iota // blocks and planes
	methodZstd                  // blocks only
	methodPlanes                // blocks only
	methodHuffman               // planes only
	methodRepeat                // planes only
)

// maxHeader is the longest header of a section: a method and a length.
const maxHeader = 1 + binary.MaxVarintLen32

var (
	errTruncated = errors.New("the encoding ends early")
	errTrailing  = errors.New("bytes follow the end of the encoding")
	errLength    = errors.New("a section decodes to the wrong length")
)

// Encode compresses src into dst, which has capacity for len(src) bytes and does
// not overlap it. The result is strictly shorter than src, or nil if src does
// not shrink. Encode is safe for concurrent use.
func Encode(dst, src []byte) []byte {
	e := encoders.Get().(*encoder)
	defer encoders.Put(e)

	dst = dst[:0]
	for block := range slices.Chunk(src, blockSize) {
		how, payload := e.encodeBlock(block)
		if len(dst)+maxHeader+len(payload) >= len(src) {
			return nil
		}
		dst = appendSection(dst, how, payload)
	}
	if len(dst) == 0 {
		return nil
	}
	return dst
}

// Decode fills dst from src, which Encode made from len(dst) bytes. Whatever src
// holds, Decode writes only within dst and needs a few MiB besides. It does not
// detect all damage: that takes a checksum. Decode is safe for concurrent use.
func Decode(dst, src []byte) error {
	d := decoders.Get().(*decoder)
	defer decoders.Put(d)

	for block := range slices.Chunk(dst, blockSize) {
		var err error
		src, err = d.decodeBlock(block, src)
		if err != nil {
			return fmt.Errorf("decompress: %w", err)
		}
	}
	if len(src) > 0 {
		return fmt.Errorf("decompress: %w", errTrailing)
	}
	return nil
}

var (
	encoders = mem.Pool{New: func() any { return newEncoder() }}
	decoders = mem.Pool{New: func() any { return newDecoder() }}
)

// An encoder holds the working memory of one Encode call.
type encoder struct {
	splitter
	huffman   huff0.Scratch
	zstd      *zstd.Encoder
	planesOut []byte
	zstdOut   []byte
}

func newEncoder() *encoder {
	return &encoder{
		// A plane that would shrink by less than 1/32 is not worth decoding.
		huffman: huff0.Scratch{Reuse: huff0.ReusePolicyNone, WantLogLess: 5},
		zstd: must(zstd.NewWriter(nil,
			zstd.WithEncoderLevel(zstd.SpeedFastest),
			zstd.WithEncoderConcurrency(1),
			zstd.WithWindowSize(blockSize),
			zstd.WithEncoderCRC(false),
			zstd.WithAllLitEntropyCompression(true))),
	}
}

// encodeBlock returns the shortest encoding it finds, valid until the next call.
func (e *encoder) encodeBlock(block []byte) (method, []byte) {
	how, best := methodRaw, block
	layout := guessLayout(block)
	if layout.width > 1 {
		planes := e.encodePlanes(block, layout.width)
		if len(planes) < len(best) {
			how, best = methodPlanes, planes
			if layout.noisy || !e.zstdMayBeat(block, len(planes)) {
				return how, best
			}
		}
	}
	frame := e.encodeZstd(block)
	if len(frame) < len(best) {
		return methodZstd, frame
	}
	return how, best
}

// zstdMayBeat reports whether zstd, tried on a sixteenth of block, comes near
// the given encoded size.
func (e *encoder) zstdMayBeat(block []byte, size int) bool {
	trial := block[len(block)/2:][:len(block)/16]
	return len(e.encodeZstd(trial))*15 < size
}

func (e *encoder) encodeZstd(block []byte) []byte {
	e.zstdOut = e.zstd.EncodeAll(block, e.zstdOut[:0])
	return e.zstdOut
}

// A decoder holds the working memory of one Decode call.
type decoder struct {
	splitter
	huffman huff0.Scratch
	zstd    *zstd.Decoder
}

func newDecoder() *decoder {
	return &decoder{zstd: must(zstd.NewReader(nil,
		zstd.WithDecoderConcurrency(1),
		zstd.WithDecoderMaxMemory(blockSize),
		zstd.WithDecoderMaxWindow(blockSize),
		zstd.WithDecodeAllCapLimit(true)))}
}

// decodeBlock fills block from the first section of src and returns the rest.
func (d *decoder) decodeBlock(block, src []byte) ([]byte, error) {
	how, payload, rest, err := cutSection(src)
	if err != nil {
		return nil, err
	}
	switch how {
	case methodRaw:
		return rest, fill(block, payload)
	case methodPlanes:
		return rest, d.decodePlanes(block, payload)
	case methodZstd:
		decoded, err := d.zstd.DecodeAll(payload, block[:0:len(block)])
		if err != nil {
			return nil, err
		}
		return rest, fill(block, decoded)
	}
	return nil, fmt.Errorf("unknown block method %d", how)
}

// fill copies src to dst, which may be the same memory, if their lengths agree.
func fill(dst, src []byte) error {
	if len(src) != len(dst) {
		return errLength
	}
	copy(dst, src)
	return nil
}

func appendSection(dst []byte, how method, payload []byte) []byte {
	dst = append(dst, byte(how))
	dst = binary.AppendUvarint(dst, uint64(len(payload)))
	return append(dst, payload...)
}

func cutSection(src []byte) (how method, payload, rest []byte, err error) {
	if len(src) == 0 {
		return 0, nil, nil, errTruncated
	}
	length, n := binary.Uvarint(src[1:])
	if n <= 0 || length > uint64(len(src)-1-n) {
		return 0, nil, nil, errTruncated
	}
	body := src[1+n:]
	return method(src[0]), body[:length], body[length:], nil
}

// must is for constructors that fail only on invalid options.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
