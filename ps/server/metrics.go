package server

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"path"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc/codes"
)

// ServeMetrics serves Prometheus metrics at /metrics until ctx is done, under the
// same TLS, token and address rule as [Server.Serve]. /healthz needs no token, and
// fails while the job is stuck. It closes the listener.
func (s *Server) ServeMetrics(ctx context.Context, listener net.Listener) error {
	if err := s.opts.CheckAddress(listener.Addr().String()); err != nil {
		return errors.Join(err, listener.Close())
	}
	if s.opts.TLS != nil {
		listener = tls.NewListener(listener, s.opts.TLS)
	}
	page := promhttp.HandlerFor(s.metrics.registry, promhttp.HandlerOpts{})
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, r *http.Request) {
		if !s.hasToken(r.Header.Values("Authorization")) {
			http.Error(w, "the token is missing or wrong", http.StatusUnauthorized)
			return
		}
		page.ServeHTTP(w, r)
	})
	mux.HandleFunc("GET /healthz", s.serveJobHealth)
	web := &http.Server{
		Handler:           mux,
		ReadHeaderTimeout: 10 * time.Second,
		ErrorLog:          slog.NewLogLogger(s.opts.Logger.Handler(), slog.LevelDebug),
	}
	defer context.AfterFunc(ctx, func() { web.Close() })()
	if err := web.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

type metrics struct {
	registry *prometheus.Registry
	calls    *prometheus.HistogramVec

	member                   *member
	rows, bytes              *prometheus.Desc
	number, savedAt, unsaved *prometheus.Desc
}

func newMetrics(member *member) *metrics {
	m := &metrics{
		registry: prometheus.NewRegistry(),
		calls: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "ckpt_ps_call_seconds",
			Help:    "Time to answer a call, by method and status code.",
			Buckets: prometheus.ExponentialBuckets(0.0001, 4, 12),
		}, []string{"method", "code"}),
		member:  member,
		rows:    prometheus.NewDesc("ckpt_ps_table_rows", "Rows or weights on this server.", []string{"table"}, nil),
		bytes:   prometheus.NewDesc("ckpt_ps_table_bytes", "Memory of a table on this server.", []string{"table"}, nil),
		number:  prometheus.NewDesc("ckpt_ps_checkpoint_number", "The checkpoint last saved or loaded, or 0.", nil, nil),
		savedAt: prometheus.NewDesc("ckpt_ps_checkpoint_timestamp_seconds", "When that checkpoint was made, or 0.", nil, nil),
		unsaved: prometheus.NewDesc("ckpt_ps_unsaved_changes", "Calls that changed a table since that checkpoint.", nil, nil),
	}
	m.registry.MustRegister(m, newJobMetrics(member), m.calls, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return m
}

func (m *metrics) record(method string, code codes.Code, took time.Duration) {
	m.calls.WithLabelValues(path.Base(method), code.String()).Observe(took.Seconds())
}

func (m *metrics) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{m.rows, m.bytes, m.number, m.savedAt, m.unsaved} {
		out <- desc
	}
}

func (m *metrics) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value int64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	for name, stats := range m.member.currentTables().stats() {
		gauge(m.rows, stats.Rows, name)
		gauge(m.bytes, stats.Bytes, name)
	}
	last := m.member.last.Load()
	gauge(m.number, last.info.Number)
	gauge(m.savedAt, max(last.info.Time.Unix(), 0))
	gauge(m.unsaved, m.member.changes.Load()-last.changes)
}
