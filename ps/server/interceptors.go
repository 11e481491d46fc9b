package server

import (
	"context"
	"path"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/ckpt/ckpt/internal/rpc"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

func (e *endpoint) authorize(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if !strings.HasPrefix(info.FullMethod, "/grpc.health.") {
		if err := rpc.Authorize(ctx, e.opts.Token); err != nil {
			return nil, err
		}
	}
	return handler(ctx, req)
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
