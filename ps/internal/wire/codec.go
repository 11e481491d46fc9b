package wire

import (
	"fmt"

	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
)

// Codec is gRPC's protobuf codec, with the same bytes on the wire, except that
// it neither allocates nor copies the reply to a pull more than it must.
type Codec struct{ encoding.CodecV2 }

// NewCodec returns the codec for both ends.
func NewCodec() Codec { return Codec{encoding.GetCodecV2(grpcproto.Name)} }

// NewValues returns a reply with room for n floats. Sending it recycles its memory.
func NewValues(n int) (*Values, []float32) {
	b := *mem.DefaultBufferPool().Get(4 * n)
	floats, _ := Words[float32](b)
	return &Values{Values: b}, floats
}

// Into stands in for a *Values reply, and receives exactly its length in floats.
type Into []float32

// Marshal encodes v.
func (c Codec) Marshal(v any) (mem.BufferSlice, error) {
	reply, ok := v.(*Values)
	if !ok || len(reply.Values) == 0 {
		return c.CodecV2.Marshal(v)
	}
	return mem.BufferSlice{
		mem.SliceBuffer(valuesHeader(len(reply.Values))),
		mem.NewBuffer(&reply.Values, mem.DefaultBufferPool()),
	}, nil
}

// Unmarshal decodes data into v.
func (c Codec) Unmarshal(data mem.BufferSlice, v any) error {
	into, ok := v.(Into)
	if !ok {
		return c.CodecV2.Unmarshal(data, v)
	}
	to := Bytes(into)
	skip := len(valuesHeader(len(to)))
	if data.Len() != skip+len(to) {
		return fmt.Errorf("a reply of %d bytes does not hold %d values", data.Len(), len(into))
	}
	for _, buffer := range data {
		b := buffer.ReadOnlyData()
		n := min(skip, len(b))
		skip -= n
		to = to[copy(to, b[n:]):]
	}
	return nil
}

// valuesHeader is what precedes size bytes in an encoded Values.
func valuesHeader(size int) []byte {
	if size == 0 {
		return nil
	}
	return protowire.AppendVarint(protowire.AppendTag(nil, 1, protowire.BytesType), uint64(size))
}
