package agent

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
)

// A frame is two little-endian 32-bit lengths, a JSON message and a body of bytes.
const (
	frameHeaderSize = 8
	maxFramePart    = 1 << 30
)

// readRequest returns an error only if the stream is no longer in step. A whole
// frame that makes no sense is a malformed request.
func readRequest(from io.Reader) (*request, error) {
	var header [frameHeaderSize]byte
	if _, err := io.ReadFull(from, header[:]); err != nil {
		return nil, err
	}
	text, err := readFramePart(from, binary.LittleEndian.Uint32(header[:]))
	if err != nil {
		return nil, err
	}
	body, err := readFramePart(from, binary.LittleEndian.Uint32(header[4:]))
	if err != nil {
		return nil, err
	}

	r := &request{body: body}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	err = decoder.Decode(r)
	if err == nil && decoder.InputOffset() != int64(len(text)) {
		err = errors.New("bytes follow its end")
	}
	if err != nil {
		r.malformed = usagef("malformed request: %v", err)
	}
	return r, nil
}

// readFramePart grows as bytes arrive, so that a length alone cannot demand memory.
func readFramePart(from io.Reader, length uint32) ([]byte, error) {
	if length > maxFramePart {
		return nil, usagef("a message of %d bytes exceeds the limit of %d", length, maxFramePart)
	}
	var data []byte
	for len(data) < int(length) {
		more := min(int(length)-len(data), max(len(data), 4<<20))
		data = slices.Grow(data, more)[:len(data)+more]
		if _, err := io.ReadFull(from, data[len(data)-more:]); err != nil {
			return nil, err
		}
	}
	return data, nil
}

func writeReply(to io.Writer, r reply) error {
	text, err := json.Marshal(r)
	if err != nil {
		return fmt.Errorf("encode a reply: %w", err)
	}
	frame := make([]byte, 0, frameHeaderSize+len(text)+len(r.body))
	frame = binary.LittleEndian.AppendUint32(frame, uint32(len(text)))
	frame = binary.LittleEndian.AppendUint32(frame, uint32(len(r.body)))
	_, err = to.Write(append(append(frame, text...), r.body...))
	return err
}
