package wire

import (
	"fmt"

	grpcmem "google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/ckpt/ckpt/internal/mem"
	"github.com/ckpt/ckpt/internal/rpc"
)

// Codec puts the same bytes on the wire as gRPC's protobuf codec. It works in
// rpc.Buffers, and neither allocates nor copies the reply to a pull more than it must.
type Codec struct{}

// Name is that of the codec that this one stands in for.
func (Codec) Name() string { return "proto" }

// NewValues returns a reply with room for n floats, every one of which must be
// set. Sending it recycles its memory.
func NewValues(n int) (*Values, []float32) {
	b := *rpc.Buffers.Get(4 * n)
	floats, _ := Words[float32](b)
	return &Values{Values: b}, floats
}

// Into stands in for a *Values reply, and receives exactly its length in floats.
type Into []float32

// Marshal encodes a message.
func (Codec) Marshal(v any) (grpcmem.BufferSlice, error) {
	if reply, ok := v.(*Values); ok {
		b := reply.Values
		return grpcmem.BufferSlice{grpcmem.SliceBuffer(valuesHeader(len(b))), grpcmem.NewBuffer(&b, rpc.Buffers)}, nil
	}
	message := v.(proto.Message)
	b := rpc.Buffers.Get(proto.Size(message))
	if _, err := (proto.MarshalOptions{UseCachedSize: true}).MarshalAppend((*b)[:0], message); err != nil {
		return nil, err
	}
	return grpcmem.BufferSlice{grpcmem.NewBuffer(b, rpc.Buffers)}, nil
}

// Unmarshal decodes data into a message or an Into.
func (Codec) Unmarshal(data grpcmem.BufferSlice, v any) error {
	into, ok := v.(Into)
	if !ok {
		whole := data.MaterializeToBuffer(rpc.Buffers)
		defer whole.Free()
		return proto.Unmarshal(whole.ReadOnlyData(), v.(proto.Message))
	}
	to := mem.Bytes(into)
	skip := len(valuesHeader(len(to)))
	if data.Len() != skip+len(to) {
		return fmt.Errorf("a reply of %d bytes does not hold %d values; if the table has been migrated, dial again", data.Len(), len(into))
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
