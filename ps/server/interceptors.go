package server

import (
	"cmp"
	"context"
	"crypto/subtle"
	"path"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/ckpt/ckpt/ps/internal/wire"
)

func (e *endpoint) authorize(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	isHealth := strings.HasPrefix(info.FullMethod, "/grpc.health.")
	if !isHealth && !e.hasToken(metadata.ValueFromIncomingContext(ctx, "authorization")) {
		return nil, status.Error(codes.Unauthenticated, "the token is missing or wrong")
	}
	return handler(ctx, req)
}

func (e *endpoint) hasToken(header []string) bool {
	return e.opts.Token == "" ||
		subtle.ConstantTimeCompare([]byte(cmp.Or(header...)), []byte(wire.Authorization(e.opts.Token))) == 1
}

// observe counts a call and gives its error a status code.
func (e *endpoint) observe(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if strings.HasPrefix(info.FullMethod, "/grpc.health.") {
		return handler(ctx, req)
	}
	start := time.Now()
	reply, err := handler(ctx, req)
	err = wire.EncodeError(err)
	e.calls.WithLabelValues(path.Base(info.FullMethod), status.Code(err).String()).Observe(time.Since(start).Seconds())
	return reply, err
}
