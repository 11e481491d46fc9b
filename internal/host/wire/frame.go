package wire

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
)

// A frame is two little-endian 32-bit lengths, a text and a body of bytes. A request's
// text is two JSON objects: its head, and then its arguments.
const (
	frameHeaderSize = 8
	// MaxBodySize bounds the text too.
	MaxBodySize = 1 << 30
)

type head struct {
	ID int64  `json:"id"`
	Op string `json:"op"`
	// Progress asks for notices until the reply.
	Progress bool `json:"progress"`
}

// A Request is one that the host has received.
type Request struct {
	// Args points to one of the types in requestTypes.
	Args any
	Body []byte
	// File is the descriptor that came with the request, if any. Whoever keeps it sets this to nil.
	File *os.File

	head      head
	malformed error
}

// Unexpected is the error for a request that does not belong where it came.
func (r *Request) Unexpected() error { return Usagef("unexpected request %q", r.head.Op) }

// A reply answers the request with its ID. With ID 0 it is a notice instead.
type reply struct {
	ID      int64    `json:"id"`
	Result  any      `json:"result,omitempty"`
	Failure *Failure `json:"failure,omitempty"`

	Warning  string    `json:"warning,omitempty"`
	Progress *[2]int64 `json:"progress,omitempty"`

	body []byte
}

func parseRequest(text, body []byte) *Request {
	r := &Request{Body: body}
	if err := r.decode(text); err != nil {
		r.malformed = Usagef("malformed request: %v", err)
	}
	return r
}

func (r *Request) decode(text []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&r.head); err != nil {
		return err
	}
	newArgs, known := requestTypes[r.head.Op]
	if !known {
		return fmt.Errorf("there is no request %q", r.head.Op)
	}
	r.Args = newArgs()
	if err := decoder.Decode(r.Args); err != nil {
		return err
	}
	if decoder.InputOffset() != int64(len(text)) {
		return errors.New("bytes follow its end")
	}
	return nil
}

// readFrame returns an error only if the stream is no longer in step.
func readFrame(from io.Reader) (text, body []byte, err error) {
	var header [frameHeaderSize]byte
	if _, err := io.ReadFull(from, header[:]); err != nil {
		return nil, nil, err
	}
	text, err = readFramePart(from, binary.LittleEndian.Uint32(header[:]))
	if err != nil {
		return nil, nil, err
	}
	body, err = readFramePart(from, binary.LittleEndian.Uint32(header[4:]))
	return text, body, err
}

// readFramePart grows as bytes arrive, so that a length alone cannot demand memory.
func readFramePart(from io.Reader, length uint32) ([]byte, error) {
	if length > MaxBodySize {
		return nil, Usagef("a message of %d bytes exceeds the limit of %d", length, MaxBodySize)
	}
	var data []byte
	for len(data) < int(length) {
		more := min(int(length)-len(data), max(15*len(data), 4<<20))
		data = slices.Grow(data, more)[:len(data)+more]
		if _, err := io.ReadFull(from, data[len(data)-more:]); err != nil {
			return nil, err
		}
	}
	return data, nil
}

func writeFrame(to io.Writer, body []byte, values ...any) error {
	var text []byte
	for _, value := range values {
		encoded, err := json.Marshal(value)
		if err != nil {
			return fmt.Errorf("encode a message: %w", err)
		}
		text = append(text, encoded...)
	}
	header := binary.LittleEndian.AppendUint32(nil, uint32(len(text)))
	header = binary.LittleEndian.AppendUint32(header, uint32(len(body)))
	frame := net.Buffers{header, text, body}
	_, err := frame.WriteTo(to)
	return err
}
