// Package metrics serves a saver's events to Prometheus.
package metrics

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/ckpt/ckpt/checkpoint/prom"
)

// A Server answers GET /metrics with what its Collector has observed.
type Server struct {
	*prom.Collector
	// Address is where it listens, with the port that it got.
	Address string
	http    *http.Server
}

// Serve listens on address, which is PORT or HOST:PORT. Without a host it is loopback.
func Serve(address string) (*Server, error) {
	if !strings.Contains(address, ":") {
		address = ":" + address
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, fmt.Errorf("serve metrics: %w", err)
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(cmp.Or(host, "127.0.0.1"), port))
	if err != nil {
		return nil, fmt.Errorf("serve metrics: %w", err)
	}
	collector, registry, routes := prom.NewCollector(), prometheus.NewRegistry(), http.NewServeMux()
	registry.MustRegister(collector)
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	s := &Server{collector, listener.Addr().String(), &http.Server{Handler: routes, ReadHeaderTimeout: 10 * time.Second}}
	go func() { _ = s.http.Serve(listener) }() // it ends only with Close
	return s, nil
}

// Close stops serving.
func (s *Server) Close() error { return s.http.Close() }
