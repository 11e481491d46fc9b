// Package rpc has what all of ckpt's gRPC services share: the settings of the transport, and the
// rules for TLS and tokens.
package rpc

import (
	"crypto/tls"
	"fmt"
	"math"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/keepalive"
)

// DefaultTimeout is how long one process waits for another, unless told otherwise.
const DefaultTimeout = 10 * time.Minute

// Transport settings for both ends. Pings find a peer whose machine has vanished.
const (
	pingInterval = 20 * time.Second
	windowBytes  = 16 << 20
	bufferBytes  = 512 << 10
)

// Dial prepares a connection, which is made on first use and again after it breaks.
func Dial(address string, config *tls.Config, token string, codec encoding.CodecV2) (*grpc.ClientConn, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, err
	}
	transport := insecure.NewCredentials()
	if config != nil {
		transport = credentials.NewTLS(config)
	} else if token != "" && !isLoopback(address) {
		return nil, fmt.Errorf("sending a token to %s needs TLS", address)
	}
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(transport),
		grpc.WithNoProxy(),
		experimental.WithBufferPool(Buffers),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(codec), grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingInterval}),
		grpc.WithStaticStreamWindowSize(windowBytes),
		grpc.WithStaticConnWindowSize(windowBytes),
		grpc.WithReadBufferSize(bufferBytes),
		grpc.WithWriteBufferSize(bufferBytes),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: pingInterval,
		}),
	}
	if token != "" {
		options = append(options, grpc.WithPerRPCCredentials(bearer(token)))
	}
	// Passthrough looks the name up on every attempt, so a moved server is found at once.
	return grpc.NewClient("passthrough:///"+address, options...)
}

// NewServer returns a server for the connections of Dial. Checking the token is up to its services.
func NewServer(config *tls.Config, codec encoding.CodecV2, options ...grpc.ServerOption) *grpc.Server {
	options = append(options,
		grpc.ForceServerCodecV2(codec),
		experimental.BufferPool(Buffers),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: pingInterval}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: pingInterval / 2}),
		grpc.StaticStreamWindowSize(windowBytes),
		grpc.StaticConnWindowSize(windowBytes),
		grpc.ReadBufferSize(bufferBytes),
		grpc.WriteBufferSize(bufferBytes),
	)
	if config != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(config)))
	}
	return grpc.NewServer(options...)
}
