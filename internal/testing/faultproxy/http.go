package faultproxy

import (
	"bytes"
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

// A Fault handles a request in place of the server, and may pass it on.
type Fault func(w http.ResponseWriter, r *http.Request, server http.Handler)

// An HTTP proxy applies a Fault to requests. It keeps their Host header, so
// their signatures stay valid.
type HTTP struct {
	// URL is what to connect to, such as http://127.0.0.1:40000.
	URL   string
	fault atomic.Pointer[Fault]
}

// NewHTTP starts a proxy to the server at a URL, with no fault.
func NewHTTP(t testing.TB, target string) *HTTP {
	p, _ := startHTTP(t, target, httptest.NewServer)
	return p
}

// NewHTTPS is NewHTTP with TLS between the client and the proxy. It also returns the
// path of the certificate to trust.
func NewHTTPS(t testing.TB, target string) (p *HTTP, certificate string) {
	p, front := startHTTP(t, target, httptest.NewTLSServer)
	certificate = filepath.Join(t.TempDir(), "proxy.pem")
	require.NoError(t, os.WriteFile(certificate, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: front.Certificate().Raw}), 0o600))
	return p, certificate
}

func startHTTP(t testing.TB, target string, start func(http.Handler) *httptest.Server) (*HTTP, *httptest.Server) {
	to, err := url.Parse(target)
	require.NoError(t, err)
	transport := &http.Transport{DisableCompression: true, MaxIdleConnsPerHost: 64}
	t.Cleanup(transport.CloseIdleConnections)
	server := &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host = to.Scheme, to.Host
			// MinIO hangs up after it has refused such a write. The next request must not meet that.
			r.Out.Close = r.In.Header.Get("If-None-Match") != ""
		},
		Transport: transport,
		ErrorLog:  log.New(io.Discard, "", 0),
	}
	p := &HTTP{}
	p.Set(Pass)
	front := start(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		(*p.fault.Load())(w, r, server)
	}))
	t.Cleanup(front.Close)
	p.URL = front.URL
	return p, front
}

// Set applies fault to every request from now on.
func (p *HTTP) Set(fault Fault) { p.fault.Store(&fault) }

// SetWhen applies fault to the requests that match, and returns their count.
func (p *HTTP) SetWhen(match func(*http.Request) bool, fault Fault) *atomic.Int64 {
	hits := new(atomic.Int64)
	p.Set(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if !match(r) {
			server.ServeHTTP(w, r)
			return
		}
		hits.Add(1)
		fault(w, r, server)
	})
	return hits
}

// Pass is no fault.
func Pass(w http.ResponseWriter, r *http.Request, server http.Handler) { server.ServeHTTP(w, r) }

// Reply answers without asking the server.
func Reply(status int, body string) Fault {
	return func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

// Unavailable answers as S3 does when it throttles.
func Unavailable(w http.ResponseWriter, r *http.Request, _ http.Handler) {
	Reply(http.StatusServiceUnavailable, "<Error><Code>SlowDown</Code><Message>busy</Message></Error>")(w, r, nil)
}

// HangUp breaks the connection without asking the server.
func HangUp(http.ResponseWriter, *http.Request, http.Handler) { panic(http.ErrAbortHandler) }

// AfterEffect lets the server carry out the request, loses its reply, and then
// applies fault. AfterEffect(Pass) is a gateway that sends a request twice.
func AfterEffect(fault Fault) Fault {
	return func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			panic(http.ErrAbortHandler)
		}
		first := r.Clone(r.Context())
		first.Body, r.Body = io.NopCloser(bytes.NewReader(body)), io.NopCloser(bytes.NewReader(body))
		server.ServeHTTP(httptest.NewRecorder(), first)
		fault(w, r, server)
	}
}

// WithoutHeader is a server that does not know a header. For a signed request,
// sign must sign it anew; otherwise it may be nil.
func WithoutHeader(name string, sign func(*http.Request)) Fault {
	return func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.Header.Get(name) != "" {
			r.Header.Del(name)
			if sign != nil {
				sign(r)
			}
		}
		server.ServeHTTP(w, r)
	}
}
