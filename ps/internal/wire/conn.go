package wire

import (
	"context"
	"crypto/tls"
	"errors"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/ckpt/ckpt/internal/rpc"
)

// Dial prepares a connection to a server.
func Dial(address string, config *tls.Config, token string) (*grpc.ClientConn, error) {
	return rpc.Dial(address, config, token, Codec{})
}

// Direct is a connection to services in the same process. Nothing is encoded.
type Direct struct {
	intercept grpc.UnaryServerInterceptor
	methods   map[string]directMethod
}

type directMethod struct {
	service any
	handler grpc.MethodHandler
}

// NewDirect returns a connection whose calls pass through intercept.
func NewDirect(intercept grpc.UnaryServerInterceptor) *Direct {
	return &Direct{intercept, map[string]directMethod{}}
}

// RegisterService implements grpc.ServiceRegistrar.
func (d *Direct) RegisterService(desc *grpc.ServiceDesc, service any) {
	for _, m := range desc.Methods {
		d.methods["/"+desc.ServiceName+"/"+m.MethodName] = directMethod{service, m.Handler}
	}
}

// Invoke copies the request and the reply, so that neither end sees the other's memory.
func (d *Direct) Invoke(ctx context.Context, method string, request, reply any, _ ...grpc.CallOption) error {
	m := d.methods[method]
	decode := func(to any) error {
		proto.Merge(to.(proto.Message), request.(proto.Message))
		return nil
	}
	result, err := m.handler(m.service, ctx, decode, d.intercept)
	if err != nil {
		return err
	}
	if _, ok := reply.(Into); !ok {
		proto.Merge(reply.(proto.Message), result.(proto.Message))
		return nil
	}
	data, err := Codec{}.Marshal(result)
	if err != nil {
		return err
	}
	defer data.Free()
	return Codec{}.Unmarshal(data, reply)
}

// NewStream fails: the protocol has no streams.
func (d *Direct) NewStream(context.Context, *grpc.StreamDesc, string, ...grpc.CallOption) (grpc.ClientStream, error) {
	return nil, errors.ErrUnsupported
}
