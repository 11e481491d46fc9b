package wire

import (
	"context"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/ckpt/ckpt/internal/wait"
)

// minSilence keeps a busy server from being taken for a frozen one.
const minSilence = 2 * time.Second

const silence = "no answer within "

// A Watched connection fails its calls once the server has been silent for a timeout.
// gRPC's own pings take 40 seconds to find a frozen process.
type Watched struct {
	*grpc.ClientConn
	timeout time.Duration
}

// Watch wraps conn.
func Watch(conn *grpc.ClientConn, timeout time.Duration) Watched {
	return Watched{conn, max(timeout, minSilence)}
}

// Invoke lets a call take any time, as long as the server answers health checks meanwhile.
func (w Watched) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	call, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watcher := time.AfterFunc(w.timeout/4, func() { cancel(w.awaitSilence(call)) })
	defer watcher.Stop()
	err := w.ClientConn.Invoke(call, method, request, reply, opts...)
	if err != nil && ctx.Err() == nil && call.Err() != nil {
		return context.Cause(call)
	}
	return err
}

func (w Watched) awaitSilence(ctx context.Context) error {
	for {
		probe, cancel := context.WithTimeout(ctx, w.timeout*3/4)
		_, err := grpc_health_v1.NewHealthClient(w.ClientConn).Check(probe, &grpc_health_v1.HealthCheckRequest{})
		cancel()
		if status.Code(err) == codes.DeadlineExceeded {
			return status.Error(codes.Unavailable, silence+w.timeout.String())
		}
		if err := wait.Sleep(ctx, w.timeout/4); err != nil {
			return err
		}
	}
}

// Silent reports whether err came from a Watched connection whose timeout has passed.
func Silent(err error) bool {
	return Unreachable(err) && strings.HasPrefix(status.Convert(err).Message(), silence)
}
