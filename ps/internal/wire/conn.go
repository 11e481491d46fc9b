package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"net"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/protobuf/proto"
)

// DefaultTimeout is how long one process waits for another, unless told otherwise.
const DefaultTimeout = 10 * time.Minute

// Transport settings for both ends. Pings find a peer whose machine has vanished.
const (
	PingInterval = 20 * time.Second
	WindowBytes  = 16 << 20
	BufferBytes  = 512 << 10
)

// Dial prepares a connection, which is made on first use and again after it breaks.
func Dial(address string, config *tls.Config, token string) (*grpc.ClientConn, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, err
	}
	transport := insecure.NewCredentials()
	if config != nil {
		transport = credentials.NewTLS(config)
	} else if token != "" && !IsLoopback(address) {
		return nil, fmt.Errorf("sending a token to %s needs TLS", address)
	}
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(transport),
		grpc.WithNoProxy(),
		experimental.WithBufferPool(Buffers),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(Codec{}), grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: PingInterval}),
		grpc.WithStaticStreamWindowSize(WindowBytes),
		grpc.WithStaticConnWindowSize(WindowBytes),
		grpc.WithReadBufferSize(BufferBytes),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: PingInterval,
		}),
	}
	if token != "" {
		options = append(options, grpc.WithPerRPCCredentials(bearer(token)))
	}
	// Passthrough looks the name up on every attempt, so a moved server is found at once.
	return grpc.NewClient("passthrough:///"+address, options...)
}

// IsLoopback reports whether host:port can be reached only from this machine.
func IsLoopback(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	return strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback()
}

// Authorization is the header that carries a token.
func Authorization(token string) string { return "Bearer " + token }

type bearer string

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": Authorization(string(b))}, nil
}

func (bearer) RequireTransportSecurity() bool { return false }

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
