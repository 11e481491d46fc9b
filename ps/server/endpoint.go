package server

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/ckpt/ckpt/internal/rpc"
	"github.com/ckpt/ckpt/ps/internal/wire"
)

// An endpoint is how a Server or a Replica meets the network: TLS, the token, health
// checks and metrics.
type endpoint struct {
	opts     Options
	health   *health.Server
	registry *prometheus.Registry
	calls    *prometheus.HistogramVec
}

func newEndpoint(opts Options) endpoint {
	e := endpoint{opts: opts, health: health.NewServer(), registry: prometheus.NewRegistry()}
	e.health.SetServingStatus(jobService, grpc_health_v1.HealthCheckResponse_SERVING)
	e.calls = prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name:    "ckpt_ps_call_seconds",
		Help:    "Time to answer a call, by method and status code.",
		Buckets: prometheus.ExponentialBuckets(0.0001, 4, 12),
	}, []string{"method", "code"})
	e.registry.MustRegister(e.calls, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return e
}

// serve answers calls until ctx is done, and goes on answering while finish runs.
func (e *endpoint) serve(ctx context.Context, listener net.Listener, register func(grpc.ServiceRegistrar), finish func() error, more ...grpc.UnaryServerInterceptor) error {
	if err := e.opts.CheckAddress(listener.Addr().String()); err != nil {
		return errors.Join(err, listener.Close(), finish())
	}
	server := rpc.NewServer(e.opts.TLS, wire.Codec{},
		grpc.ChainUnaryInterceptor(e.authorize, e.observe),
		grpc.ChainUnaryInterceptor(more...),
		grpc.MaxRecvMsgSize(e.opts.MaxMessageBytes),
		grpc.NumStreamWorkers(8), // a new goroutine for each call would grow its stack every time
	)
	register(server)
	grpc_health_v1.RegisterHealthServer(server, e.health)
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	var err error
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	err = errors.Join(err, finish())
	// Replies on their way get a moment. A health watch would never end by itself.
	defer time.AfterFunc(2*time.Second, server.Stop).Stop()
	server.GracefulStop()
	return err
}

func (e *endpoint) serveMetrics(ctx context.Context, listener net.Listener, problem func() string) error {
	if err := e.opts.CheckAddress(listener.Addr().String()); err != nil {
		return errors.Join(err, listener.Close())
	}
	if e.opts.TLS != nil {
		listener = tls.NewListener(listener, e.opts.TLS)
	}
	page := promhttp.HandlerFor(e.registry, promhttp.HandlerOpts{})
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, r *http.Request) {
		if !rpc.HasToken(r.Header.Values("Authorization"), e.opts.Token) {
			http.Error(w, "the token is missing or wrong", http.StatusUnauthorized)
			return
		}
		page.ServeHTTP(w, r)
	})
	mux.HandleFunc("GET /healthz", jobHealthHandler(problem))
	web := &http.Server{
		Handler:           mux,
		ReadHeaderTimeout: 10 * time.Second,
		ErrorLog:          slog.NewLogLogger(e.opts.Logger.Handler(), slog.LevelDebug),
	}
	defer context.AfterFunc(ctx, func() { web.Close() })()
	if err := web.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
